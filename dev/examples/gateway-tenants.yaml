# Once hub has a gatewayRef, its new tenants are served through that gateway. Their manifests are as ever.
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdTenant
metadata:
  name: own
  namespace: team-a
spec:
  clusterRef:
    name: hub
    namespace: etcd-system
---
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdTenant
metadata:
  name: own
  namespace: team-b
spec:
  clusterRef:
    name: hub
    namespace: etcd-system
