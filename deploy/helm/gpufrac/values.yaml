# Built from kubernetes/Containerfile, and pushed to where the nodes can pull it.
image:
  repository: localhost/gpufrac-kubernetes
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Choose the nodes that have GPUs: the pod doesn't start without NVIDIA's libraries.
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
priorityClassName: system-node-critical
hostNetwork: false

# Paths on the node.
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi

nvidia:
  # The node's folder that holds libnvidia-ml.so.1 and libcuda.so.1.
  libraryDir: /usr/lib/x86_64-linux-gnu
  # The kind in NVIDIA's CDI spec. Its devices have to be named by UUID.
  cdiKind: nvidia.com/gpu

driver:
  # The quota of a claim that asks for no memory.
  defaultMemory: 4Gi
  # From one look at the GPUs to the next. Grants are swept every sixth time.
  periodSeconds: 10
  resources:
    requests: {cpu: 10m, memory: 32Mi}

daemon:
  # Memory on each card that no claim gets, such as 1Gi.
  reserve: "0"
  metricsPort: 9747
  env: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
