{{- define "gpufrac.selector" -}}
app.kubernetes.io/name: gpufrac
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpufrac.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "gpufrac.selector" . | nindent 2 }}
{{- end }}

{{- define "gpufrac.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpufrac.config" -}}
reserve = {{ .Values.daemon.reserve | quote }}

[metrics]
listen = "0.0.0.0:{{ .Values.daemon.metricsPort }}"
{{- end }}
