# Optional: gives the label `gpu` to replicas whose pods don't name a GPU type in their
# nodeSelector, by reading it from the node. Set the subject's namespace to tailgate's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tailgate-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tailgate-nodes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tailgate-nodes
subjects:
  - kind: ServiceAccount
    name: tailgate
    namespace: default
