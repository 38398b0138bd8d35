# What Kubernetes discovery needs. Apply it in the namespace of the models' Service:
#   kubectl apply --namespace MODELS --filename deploy/rbac.yaml
# If tailgate runs in another namespace, create the ServiceAccount there and add that namespace
# to the subject below.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailgate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tailgate-discovery
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Optional: gives replicas the labels `revision` and, from a pod's nodeSelector, `gpu`.
  # It also lets the account read pod specs, with any environment values written in them.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tailgate-discovery
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tailgate-discovery
subjects:
  - kind: ServiceAccount
    name: tailgate
