# Three pods at 0.2, 0.5 and 0.3 of an 80 GB GPU. Each prints the GPU as it sees it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpufrac.io
            capacity:
              requests: {compute: "0.2", memory: 15Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, --loop=60]
      resources:
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: large
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpufrac.io
            capacity:
              requests: {compute: "0.5", memory: 39Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: large
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: large}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, --loop=60]
      resources:
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: medium
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpufrac.io
            capacity:
              requests: {compute: "0.3", memory: 23Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: medium
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: medium}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, --loop=60]
      resources:
        claims: [{name: gpu}]
