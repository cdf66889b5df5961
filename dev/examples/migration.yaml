# The platform team moves team-a's tenant to a second etcd, while it goes on writing.
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdCluster
metadata:
  name: spare
  namespace: etcd-system
spec:
  endpoints: ["https://etcd.example.com:2379"]
  authSecretRef:
    name: spare-root
  allowedNamespaces: [team-a]
---
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdTenantMigration
metadata:
  name: app-to-spare
spec:
  tenantRef: {namespace: team-a, name: app}
  source: {namespace: etcd-system, name: hub}
  target: {namespace: etcd-system, name: spare}
