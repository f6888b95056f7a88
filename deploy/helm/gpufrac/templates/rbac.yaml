apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
# Only the driver's container mounts a token.
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
rules:
  # The kubelet names a claim, and the amounts are in its status.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, create, patch, delete]
  # For the node's UID, so that its slices go when it does.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name | quote }}
    namespace: {{ .Release.Namespace | quote }}
---
# A role can't be narrowed to one node's slices, so this does it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  variables:
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
    - name: nodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
  validations:
    - expression: variables.slice.driver == "gpu.gpufrac.io" && variables.slice.?nodeName.orValue("") in variables.nodes
      message: gpufrac's driver may change only its own slices on its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpufrac.metadata" . | nindent 2 }}
spec:
  policyName: {{ .Release.Name | quote }}
  validationActions: [Deny]
