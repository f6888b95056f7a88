apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  daemon.toml: |
    {{- include "gpufrac.config" . | nindent 4 }}
