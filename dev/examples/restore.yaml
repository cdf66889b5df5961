# team-a puts its tenant's keys back as they were. The tenant's cluster needs spec.backup.
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdTenantRestore
metadata:
  name: undo
  namespace: team-a
spec:
  tenantRef: {name: app}
  # Or a second, such as time: "2027-01-05T10:00:00Z"
  revision: 1234
