# Every right that the operator has, apart from its Lease. The tests run under these rules.

# In each namespace that it serves.
namespaced:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdbackupstores, etcdclusters, etcdgateways, etcdtenantrestores, etcdtenants]
    verbs: [get, list, watch, patch]
  # For the gateway `default` of managed clusters.
  - apiGroups: [etcdetcetc.io]
    resources: [etcdgateways]
    verbs: [create]
  - apiGroups: [etcdetcetc.io]
    resources:
      - etcdbackupstores/status
      - etcdclusters/status
      - etcdgateways/status
      - etcdmembers/status
      - etcdtenantrestores/status
      - etcdtenants/status
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  # In a Role, this reaches the Role's own namespace.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # The rest is for managed clusters and gateways.
  - apiGroups: [etcdetcetc.io]
    resources: [etcdmembers]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]

# What no Role can give.
cluster:
  - apiGroups: [etcdetcetc.io]
    resources: [etcdclusterdrains, etcdtenantimports, etcdtenantmigrations]
    verbs: [get, list, watch, patch]
  # For drains.
  - apiGroups: [etcdetcetc.io]
    resources: [etcdtenantmigrations]
    verbs: [create, delete]
  - apiGroups: [etcdetcetc.io]
    resources: [etcdclusterdrains/status, etcdtenantimports/status, etcdtenantmigrations/status]
    verbs: [patch]
  # Its UID is the default ownerId.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]

# In the namespace `default`, where Kubernetes keeps the Events of cluster-scoped objects.
default:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
