# The account under which the tests and the demo run the operator.
apiVersion: v1
kind: Namespace
metadata: {name: etcdetcetc}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: etcdetcetc, namespace: etcdetcetc}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: etcdetcetc}
rules:
  - apiGroups: [etcdetcetc.io]
    resources: ["*"]
    verbs: ["*"]
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get, list, watch, create, patch, update, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: etcdetcetc}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: etcdetcetc}
subjects:
  - {kind: ServiceAccount, name: etcdetcetc, namespace: etcdetcetc}
