apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "gpufrac.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpufrac.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "gpufrac.config" . | sha256sum }}
        kubectl.kubernetes.io/default-container: driver
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.daemon.metricsPort | quote }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      hostNetwork: {{ .Values.hostNetwork }}
      # NVML names processes by the node's PIDs.
      hostPID: true
      containers:
        - name: daemon
          {{- include "gpufrac.image" . | nindent 10 }}
          command: [/usr/bin/gpufrac, daemon, --config, /etc/gpufrac/daemon.toml]
          env: {{ toJson .Values.daemon.env }}
          ports:
            - name: metrics
              containerPort: {{ .Values.daemon.metricsPort }}
          resources: {{ toJson .Values.daemon.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # For /dev/nvidia*, without taking a GPU from the scheduler.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/gpufrac, readOnly: true}
            - {name: table, mountPath: /run/gpufrac}
            - {name: state, mountPath: /var/lib/gpufrac}
            - {name: nvml, mountPath: /usr/lib/libnvidia-ml.so.1, readOnly: true}
            - {name: cuda, mountPath: /usr/lib/libcuda.so.1, readOnly: true}
        - name: driver
          {{- include "gpufrac.image" . | nindent 10 }}
          command: [/usr/bin/gpufrac-kubernetes]
          args:
            - {{ printf "--cdi-dir=%s" .Values.cdiDir | quote }}
            - {{ printf "--gpu-kind=%s" .Values.nvidia.cdiKind | quote }}
            - {{ printf "--default-memory=%s" .Values.driver.defaultMemory | quote }}
            - --period={{ .Values.driver.periodSeconds }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: KUBELET_DIR, value: {{ .Values.kubeletDir | quote }}}
          readinessProbe:
            exec:
              command: [/usr/bin/gpufrac-kubernetes, --ready]
            periodSeconds: {{ .Values.driver.periodSeconds }}
            timeoutSeconds: 10
          resources: {{ toJson .Values.driver.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The folders that it writes are root's.
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: table, mountPath: /run/gpufrac}
            - {name: cdi, mountPath: {{ .Values.cdiDir | quote }}}
            - {name: plugin, mountPath: {{ printf "%s/plugins/gpu.gpufrac.io" .Values.kubeletDir | quote }}}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        - name: table
          hostPath: {path: /run/gpufrac, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/gpufrac, type: DirectoryOrCreate}
        - name: nvml
          hostPath: {path: {{ printf "%s/libnvidia-ml.so.1" .Values.nvidia.libraryDir | quote }}, type: File}
        - name: cuda
          hostPath: {path: {{ printf "%s/libcuda.so.1" .Values.nvidia.libraryDir | quote }}, type: File}
        - name: cdi
          hostPath: {path: {{ .Values.cdiDir | quote }}, type: DirectoryOrCreate}
        - name: plugin
          hostPath: {path: {{ printf "%s/plugins/gpu.gpufrac.io" .Values.kubeletDir | quote }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}, type: Directory}
