apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.gpufrac.io
  labels:
    {{- include "gpufrac.selector" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.gpufrac.io"
