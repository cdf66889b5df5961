# Made by `cargo xtask generate`. Do not edit.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdclusters.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdCluster
    plural: etcdclusters
    shortNames:
    - etcdc
    singular: etcdcluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.readyReplicas
      name: Members
      type: integer
    - jsonPath: .status.dbSize
      name: Size
      type: string
    - jsonPath: .status.tenants
      name: Tenants
      type: integer
    - jsonPath: .status.conditions[?(@.type=="BackedUp")].reason
      name: Backup
      type: string
    - jsonPath: .status.leader
      name: Leader
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An etcd that tenants can share.
        properties:
          spec:
            description: How the operator reaches or runs the etcd, and who may use it.
            properties:
              allowedNamespaces:
                description: >-
                  The namespaces whose tenants may use this etcd, besides the cluster's own; "*"
                  allows all. Removing a namespace revokes its tenants' access and keeps their keys.
                items:
                  maxLength: 63
                  pattern: ^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$
                  type: string
                maxItems: 10000
                type: array
              authSecretRef:
                description: "The Secret with root credentials for the existing etcd: username and password, tls.crt and tls.key, or both pairs. With TLS it also needs ca.crt."
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              backup:
                description: Backs the etcd up continuously. By default there is no backup.
                nullable: true
                properties:
                  flushInterval:
                    default: 5s
                    description: >-
                      How long a write may wait before it is stored. If etcd is destroyed, the writes
                      of this time and 2s more can be lost.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                  retention:
                    default: 168h
                    description: How far back a restore has to be able to go. Older backups are deleted.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                  schedule:
                    description: >-
                      When to take a new base, as a cron schedule in UTC. The default is daily, at a
                      time that depends on the cluster's name.
                    maxLength: 256
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: schedule must have five fields, in UTC, like "0 3 * * *"
                      rule: >-
                        self.matches('^[[:space:]]*(@[a-z]+|([^[:space:]=]+[[:space:]]+){4}[^[:space:]]+)[[:space:]]*$')
                  storeRef:
                    description: The EtcdBackupStore to write to, in the cluster's namespace.
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                required:
                - storeRef
                type: object
                x-kubernetes-validations:
                - message: flushInterval must be from 100ms to 1h
                  rule: >-
                    duration(self.flushInterval) >= duration('100ms') &&
                    duration(self.flushInterval) <= duration('1h')
                - message: retention must be 1s or longer; to keep backups for good, write 876000h
                  rule: duration(self.retention) >= duration('1s')
              endpoints:
                description: >-
                  The client URLs of an existing etcd. A URL without a scheme uses https if the
                  Secret has a ca.crt, and http otherwise.
                items:
                  maxLength: 1024
                  minLength: 1
                  type: string
                maxItems: 32
                minItems: 1
                type: array
              gatewayRef:
                description: >-
                  The EtcdGateway of this namespace that serves new tenants. Existing tenants
                  stay as they are until they are migrated.
                nullable: true
                properties:
                  name:
                    description: The EtcdGateway's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              maintenance:
                description: "Configures compaction and defragmentation. By default a managed etcd gets both. An existing etcd is only compacted: always if it has a gateway, and otherwise once it is past half its quota."
                nullable: true
                properties:
                  compactAfter:
                    description: How much history to keep, such as 1h. 0s turns compaction off.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                  defragment:
                    description: Whether to defragment the members, one at a time, to free unused disk space.
                    nullable: true
                    type: boolean
                type: object
              managed:
                description: >-
                  Makes the operator run etcd itself. Set it instead of endpoints and
                  authSecretRef.
                nullable: true
                properties:
                  authTokens:
                    default: Simple
                    description: "The type of auth token that etcd issues: Simple or JWT. For JWT the operator generates the signing key."
                    enum:
                    - Simple
                    - JWT
                    type: string
                  bootstrap:
                    description: >-
                      The data or revision that a new cluster starts with. It is ignored once the
                      first member runs.
                    nullable: true
                    properties:
                      backup:
                        description: Restores the cluster from the backups of a cluster, which may be gone.
                        nullable: true
                        properties:
                          cluster:
                            description: The EtcdCluster that was backed up. It need not exist.
                            properties:
                              name:
                                description: The object's name.
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                type: string
                              namespace:
                                description: The object's namespace.
                                maxLength: 63
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                                type: string
                            required:
                            - name
                            - namespace
                            type: object
                          revision:
                            description: The revision to restore.
                            format: int64
                            minimum: 1.0
                            nullable: true
                            type: integer
                          storeId:
                            description: >-
                              The storeId of the etcd that was backed up. It is needed only where the store
                              has backups of several etcds of this name, and the choice is not clear.
                            maxLength: 64
                            minLength: 1
                            nullable: true
                            type: string
                          storeRef:
                            description: The EtcdBackupStore to read from, in the cluster's namespace.
                            properties:
                              name:
                                description: The object's name.
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                type: string
                            required:
                            - name
                            type: object
                          time:
                            description: >-
                              The second to restore, such as 2027-01-05T10:00:00Z. With neither time nor
                              revision, the latest keys are restored.
                            maxLength: 64
                            nullable: true
                            type: string
                            x-kubernetes-validations:
                            - message: >-
                                must be a time with a zone, such as 2027-01-05T10:00:00Z or
                                2027-01-05T11:00:00+01:00
                              rule: >-
                                self.matches('^ *[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt
                                ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]{1,9})?)?([Zz]|[-+][0-9]{2}(:?[0-9]{2})?)[[:space:]]*$')
                        required:
                        - cluster
                        - storeRef
                        type: object
                        x-kubernetes-validations:
                        - message: give time or revision, not both
                          rule: "!has(self.time) || !has(self.revision)"
                      minRevision:
                        description: >-
                          The lowest revision to start at. Set it so that a tenant can migrate here from
                          an etcd with a high revision.
                        format: int64
                        maximum: 8000000000000000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      snapshot:
                        description: Restores the cluster from a snapshot, or from a former member's volume.
                        nullable: true
                        properties:
                          claimName:
                            description: The name of a PersistentVolumeClaim in the same namespace that holds the data.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                          path:
                            description: >-
                              The path of a file from `etcdctl snapshot save` on that volume. If omitted, the
                              volume must be a former member's, and its database is restored.
                            maxLength: 1024
                            minLength: 1
                            nullable: true
                            type: string
                        required:
                        - claimName
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: give snapshot or backup, not both
                      rule: "!has(self.snapshot) || !has(self.backup)"
                  deletionPolicy:
                    default: Retain
                    description: "What happens to the members' PersistentVolumeClaims when the cluster is deleted: Retain or Delete."
                    enum:
                    - Retain
                    - Delete
                    type: string
                  imageRepository:
                    description: >-
                      The etcd image, without a tag. The tag is `v` followed by the version. The
                      default is etcd's official image.
                    maxLength: 255
                    minLength: 1
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: imageRepository takes no tag and no digest; the tag comes from version
                      rule: "self.matches('^([^/@ ]+/)*[^/@: ]+$')"
                  options:
                    additionalProperties:
                      description: "The value of an etcd flag: a string or a 64-bit integer."
                      x-kubernetes-int-or-string: true
                    description: >-
                      Additional etcd flags, by name. Put true and false in quotes. Flags that the
                      operator sets itself are refused.
                    maxProperties: 100
                    type: object
                    x-kubernetes-validations:
                    - message: "options holds a flag that the operator owns: those for the name, folders, URLs, membership, certificates, auth-token and the log's format and outputs; remove it"
                      rule: "[\"name\", \"data-dir\", \"wal-dir\", \"config-file\", \"version\", \"listen-client-urls\", \"listen-client-http-urls\", \"listen-peer-urls\", \"listen-metrics-urls\", \"advertise-client-urls\", \"initial-advertise-peer-urls\", \"initial-cluster\", \"initial-cluster-state\", \"initial-cluster-token\", \"force-new-cluster\", \"strict-reconfig-check\", \"discovery\", \"discovery-srv\", \"discovery-token\", \"discovery-endpoints\", \"proxy\", \"auth-token\", \"auto-tls\", \"cert-file\", \"key-file\", \"client-cert-file\", \"client-key-file\", \"client-cert-auth\", \"trusted-ca-file\", \"peer-auto-tls\", \"peer-cert-file\", \"peer-key-file\", \"peer-client-cert-file\", \"peer-client-key-file\", \"peer-client-cert-auth\", \"peer-trusted-ca-file\", \"peer-skip-client-san-verification\", \"experimental-peer-skip-client-san-verification\", \"help\", \"log-format\", \"log-outputs\"].all(flag, !(flag in self) && !('--' + flag in self))"
                    - message: "quota-backend-bytes and max-request-bytes each must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || ["quota-backend-bytes",
                        "--quota-backend-bytes", "max-request-bytes", "--max-request-bytes"].all(flag, !(flag
                        in self) || !(type(self[flag]) != int && !isQuantity(self[flag])))
                    - message: >-
                        quota-backend-bytes must be 1Mi or more; a bare number counts bytes, so write
                        it like 8Gi
                      optionalOldSelf: true
                      rule: "(oldSelf.hasValue() && oldSelf.value() == self) || [\"quota-backend-bytes\", \"--quota-backend-bytes\"].all(flag, !(flag in self) || (type(self[flag]) != int && !isQuantity(self[flag])) || !(type(self[flag]) == int ? quantity('0').add(int(self[flag])) : quantity(self[flag])).isLessThan(quantity('1Mi')) || !(type(self[flag]) == int ? quantity('0').add(int(self[flag])) : quantity(self[flag])).isGreaterThan(quantity('0')))"
                  pod:
                    default: {}
                    description: Settings for the members' pods. A change restarts one member at a time.
                    properties:
                      affinity:
                        description: >-
                          The pods' affinity. Unless podAntiAffinity is set, the pods prefer different
                          nodes and zones.
                        nullable: true
                        properties:
                          nodeAffinity:
                            description: Describes node affinity scheduling rules for the pod.
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                                  expressions specified by this field, but it may choose a node that violates one or
                                  more of the expressions. The node that is most preferred is the one with the
                                  greatest sum of weights, i.e. for each node that meets all of the scheduling
                                  requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                                  compute a sum by iterating through the elements of this field and adding "weight"
                                  to the sum if the node matches the corresponding matchExpressions; the node(s)
                                  with the highest sum are the most preferred.
                                items:
                                  description: >-
                                    An empty preferred scheduling term matches all objects with implicit weight 0
                                    (i.e. it's a no-op). A null preferred scheduling term matches no objects (i.e. is
                                    also a no-op).
                                  properties:
                                    preference:
                                      description: A node selector term, associated with the corresponding weight.
                                      properties:
                                        matchExpressions:
                                          description: A list of node selector requirements by node's labels.
                                          items:
                                            description: >-
                                              A node selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: The label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  Represents a key's relationship to a set of values. Valid operators are In,
                                                  NotIn, Exists, DoesNotExist. Gt, and Lt.
                                                type: string
                                              values:
                                                description: >-
                                                  An array of string values. If the operator is In or NotIn, the values array
                                                  must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                  be empty. If the operator is Gt or Lt, the values array must have a single
                                                  element, which will be interpreted as an integer. This array is replaced during a
                                                  strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchFields:
                                          description: A list of node selector requirements by node's fields.
                                          items:
                                            description: >-
                                              A node selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: The label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  Represents a key's relationship to a set of values. Valid operators are In,
                                                  NotIn, Exists, DoesNotExist. Gt, and Lt.
                                                type: string
                                              values:
                                                description: >-
                                                  An array of string values. If the operator is In or NotIn, the values array
                                                  must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                  be empty. If the operator is Gt or Lt, the values array must have a single
                                                  element, which will be interpreted as an integer. This array is replaced during a
                                                  strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                      type: object
                                    weight:
                                      description: >-
                                        Weight associated with matching the corresponding nodeSelectorTerm, in the
                                        range 1-100.
                                      format: int32
                                      maximum: 2147483647.0
                                      minimum: -2147483648.0
                                      type: integer
                                  required:
                                  - preference
                                  - weight
                                  type: object
                                type: array
                              requiredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  If the affinity requirements specified by this field are not met at scheduling
                                  time, the pod will not be scheduled onto the node. If the affinity requirements
                                  specified by this field cease to be met at some point during pod execution (e.g.
                                  due to an update), the system may or may not try to eventually evict the pod from
                                  its node.
                                properties:
                                  nodeSelectorTerms:
                                    description: Required. A list of node selector terms. The terms are ORed.
                                    items:
                                      description: >-
                                        A null or empty node selector term matches no objects. The requirements of them
                                        are ANDed. The TopologySelectorTerm type implements a subset of the
                                        NodeSelectorTerm.
                                      properties:
                                        matchExpressions:
                                          description: A list of node selector requirements by node's labels.
                                          items:
                                            description: >-
                                              A node selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: The label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  Represents a key's relationship to a set of values. Valid operators are In,
                                                  NotIn, Exists, DoesNotExist. Gt, and Lt.
                                                type: string
                                              values:
                                                description: >-
                                                  An array of string values. If the operator is In or NotIn, the values array
                                                  must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                  be empty. If the operator is Gt or Lt, the values array must have a single
                                                  element, which will be interpreted as an integer. This array is replaced during a
                                                  strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchFields:
                                          description: A list of node selector requirements by node's fields.
                                          items:
                                            description: >-
                                              A node selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: The label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  Represents a key's relationship to a set of values. Valid operators are In,
                                                  NotIn, Exists, DoesNotExist. Gt, and Lt.
                                                type: string
                                              values:
                                                description: >-
                                                  An array of string values. If the operator is In or NotIn, the values array
                                                  must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                  be empty. If the operator is Gt or Lt, the values array must have a single
                                                  element, which will be interpreted as an integer. This array is replaced during a
                                                  strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                      type: object
                                    type: array
                                required:
                                - nodeSelectorTerms
                                type: object
                            type: object
                          podAffinity:
                            description: >-
                              Describes pod affinity scheduling rules (e.g. co-locate this pod in the same
                              node, zone, etc. as some other pod(s)).
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                                  expressions specified by this field, but it may choose a node that violates one or
                                  more of the expressions. The node that is most preferred is the one with the
                                  greatest sum of weights, i.e. for each node that meets all of the scheduling
                                  requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                                  compute a sum by iterating through the elements of this field and adding "weight"
                                  to the sum if the node has pods which matches the corresponding podAffinityTerm;
                                  the node(s) with the highest sum are the most preferred.
                                items:
                                  description: >-
                                    The weights of all of the matched WeightedPodAffinityTerm fields are added
                                    per-node to find the most preferred node(s)
                                  properties:
                                    podAffinityTerm:
                                      description: Required. A pod affinity term, associated with the corresponding weight.
                                      properties:
                                        labelSelector:
                                          description: >-
                                            A label query over a set of resources, in this case pods. If it's null, this
                                            PodAffinityTerm matches with no Pods.
                                          properties:
                                            matchExpressions:
                                              description: >-
                                                matchExpressions is a list of label selector requirements. The requirements are
                                                ANDed.
                                              items:
                                                description: >-
                                                  A label selector requirement is a selector that contains values, a key, and an
                                                  operator that relates the key and values.
                                                properties:
                                                  key:
                                                    description: key is the label key that the selector applies to.
                                                    type: string
                                                  operator:
                                                    description: >-
                                                      operator represents a key's relationship to a set of values. Valid operators
                                                      are In, NotIn, Exists and DoesNotExist.
                                                    type: string
                                                  values:
                                                    description: >-
                                                      values is an array of string values. If the operator is In or NotIn, the values
                                                      array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                      array must be empty. This array is replaced during a strategic merge patch.
                                                    items:
                                                      type: string
                                                    type: array
                                                required:
                                                - key
                                                - operator
                                                type: object
                                              type: array
                                            matchLabels:
                                              additionalProperties:
                                                type: string
                                              description: >-
                                                matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                                matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                                "key", the operator is "In", and the values array contains only "value". The
                                                requirements are ANDed.
                                              type: object
                                          type: object
                                        matchLabelKeys:
                                          description: >-
                                            MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                            into consideration. The keys are used to lookup values from the incoming pod
                                            labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                            select the group of existing pods which pods will be taken into consideration for
                                            the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                            labels will be ignored. The default value is empty. The same key is forbidden to
                                            exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                            set when labelSelector isn't set.
                                          items:
                                            type: string
                                          type: array
                                        mismatchLabelKeys:
                                          description: >-
                                            MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                            into consideration. The keys are used to lookup values from the incoming pod
                                            labels, those key-value labels are merged with `labelSelector` as `key notin
                                            (value)` to select the group of existing pods which pods will be taken into
                                            consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                            incoming pod labels will be ignored. The default value is empty. The same key is
                                            forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                            cannot be set when labelSelector isn't set.
                                          items:
                                            type: string
                                          type: array
                                        namespaceSelector:
                                          description: >-
                                            A label query over the set of namespaces that the term applies to. The term is
                                            applied to the union of the namespaces selected by this field and the ones listed
                                            in the namespaces field. null selector and null or empty namespaces list means
                                            "this pod's namespace". An empty selector ({}) matches all namespaces.
                                          properties:
                                            matchExpressions:
                                              description: >-
                                                matchExpressions is a list of label selector requirements. The requirements are
                                                ANDed.
                                              items:
                                                description: >-
                                                  A label selector requirement is a selector that contains values, a key, and an
                                                  operator that relates the key and values.
                                                properties:
                                                  key:
                                                    description: key is the label key that the selector applies to.
                                                    type: string
                                                  operator:
                                                    description: >-
                                                      operator represents a key's relationship to a set of values. Valid operators
                                                      are In, NotIn, Exists and DoesNotExist.
                                                    type: string
                                                  values:
                                                    description: >-
                                                      values is an array of string values. If the operator is In or NotIn, the values
                                                      array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                      array must be empty. This array is replaced during a strategic merge patch.
                                                    items:
                                                      type: string
                                                    type: array
                                                required:
                                                - key
                                                - operator
                                                type: object
                                              type: array
                                            matchLabels:
                                              additionalProperties:
                                                type: string
                                              description: >-
                                                matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                                matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                                "key", the operator is "In", and the values array contains only "value". The
                                                requirements are ANDed.
                                              type: object
                                          type: object
                                        namespaces:
                                          description: >-
                                            namespaces specifies a static list of namespace names that the term applies to.
                                            The term is applied to the union of the namespaces listed in this field and the
                                            ones selected by namespaceSelector. null or empty namespaces list and null
                                            namespaceSelector means "this pod's namespace".
                                          items:
                                            type: string
                                          type: array
                                        topologyKey:
                                          description: >-
                                            This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                            the pods matching the labelSelector in the specified namespaces, where
                                            co-located is defined as running on a node whose value of the label with key topologyKey
                                            matches that of any node on which any of the selected pods is running. Empty
                                            topologyKey is not allowed.
                                          type: string
                                      required:
                                      - topologyKey
                                      type: object
                                    weight:
                                      description: >-
                                        weight associated with matching the corresponding podAffinityTerm, in the range
                                        1-100.
                                      format: int32
                                      maximum: 2147483647.0
                                      minimum: -2147483648.0
                                      type: integer
                                  required:
                                  - podAffinityTerm
                                  - weight
                                  type: object
                                type: array
                              requiredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  If the affinity requirements specified by this field are not met at scheduling
                                  time, the pod will not be scheduled onto the node. If the affinity requirements
                                  specified by this field cease to be met at some point during pod execution (e.g.
                                  due to a pod label update), the system may or may not try to eventually evict the
                                  pod from its node. When there are multiple elements, the lists of nodes
                                  corresponding to each podAffinityTerm are intersected, i.e. all terms must be satisfied.
                                items:
                                  description: >-
                                    Defines a set of pods (namely those matching the labelSelector relative to the
                                    given namespace(s)) that this pod should be co-located (affinity) or not
                                    co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                    value of the label with key <topologyKey> matches that of any node on which a pod
                                    of the set of pods is running
                                  properties:
                                    labelSelector:
                                      description: >-
                                        A label query over a set of resources, in this case pods. If it's null, this
                                        PodAffinityTerm matches with no Pods.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    matchLabelKeys:
                                      description: >-
                                        MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                        select the group of existing pods which pods will be taken into consideration for
                                        the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                        labels will be ignored. The default value is empty. The same key is forbidden to
                                        exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                        set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    mismatchLabelKeys:
                                      description: >-
                                        MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key notin
                                        (value)` to select the group of existing pods which pods will be taken into
                                        consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                        incoming pod labels will be ignored. The default value is empty. The same key is
                                        forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                        cannot be set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    namespaceSelector:
                                      description: >-
                                        A label query over the set of namespaces that the term applies to. The term is
                                        applied to the union of the namespaces selected by this field and the ones listed
                                        in the namespaces field. null selector and null or empty namespaces list means
                                        "this pod's namespace". An empty selector ({}) matches all namespaces.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    namespaces:
                                      description: >-
                                        namespaces specifies a static list of namespace names that the term applies to.
                                        The term is applied to the union of the namespaces listed in this field and the
                                        ones selected by namespaceSelector. null or empty namespaces list and null
                                        namespaceSelector means "this pod's namespace".
                                      items:
                                        type: string
                                      type: array
                                    topologyKey:
                                      description: >-
                                        This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                        the pods matching the labelSelector in the specified namespaces, where
                                        co-located is defined as running on a node whose value of the label with key topologyKey
                                        matches that of any node on which any of the selected pods is running. Empty
                                        topologyKey is not allowed.
                                      type: string
                                  required:
                                  - topologyKey
                                  type: object
                                type: array
                            type: object
                          podAntiAffinity:
                            description: >-
                              Describes pod anti-affinity scheduling rules (e.g. avoid putting this pod in
                              the same node, zone, etc. as some other pod(s)).
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  The scheduler will prefer to schedule pods to nodes that satisfy the
                                  anti-affinity expressions specified by this field, but it may choose a node that violates
                                  one or more of the expressions. The node that is most preferred is the one with
                                  the greatest sum of weights, i.e. for each node that meets all of the scheduling
                                  requirements (resource request, requiredDuringScheduling anti-affinity expressions,
                                  etc.), compute a sum by iterating through the elements of this field and adding
                                  "weight" to the sum if the node has pods which matches the corresponding
                                  podAffinityTerm; the node(s) with the highest sum are the most preferred.
                                items:
                                  description: >-
                                    The weights of all of the matched WeightedPodAffinityTerm fields are added
                                    per-node to find the most preferred node(s)
                                  properties:
                                    podAffinityTerm:
                                      description: Required. A pod affinity term, associated with the corresponding weight.
                                      properties:
                                        labelSelector:
                                          description: >-
                                            A label query over a set of resources, in this case pods. If it's null, this
                                            PodAffinityTerm matches with no Pods.
                                          properties:
                                            matchExpressions:
                                              description: >-
                                                matchExpressions is a list of label selector requirements. The requirements are
                                                ANDed.
                                              items:
                                                description: >-
                                                  A label selector requirement is a selector that contains values, a key, and an
                                                  operator that relates the key and values.
                                                properties:
                                                  key:
                                                    description: key is the label key that the selector applies to.
                                                    type: string
                                                  operator:
                                                    description: >-
                                                      operator represents a key's relationship to a set of values. Valid operators
                                                      are In, NotIn, Exists and DoesNotExist.
                                                    type: string
                                                  values:
                                                    description: >-
                                                      values is an array of string values. If the operator is In or NotIn, the values
                                                      array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                      array must be empty. This array is replaced during a strategic merge patch.
                                                    items:
                                                      type: string
                                                    type: array
                                                required:
                                                - key
                                                - operator
                                                type: object
                                              type: array
                                            matchLabels:
                                              additionalProperties:
                                                type: string
                                              description: >-
                                                matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                                matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                                "key", the operator is "In", and the values array contains only "value". The
                                                requirements are ANDed.
                                              type: object
                                          type: object
                                        matchLabelKeys:
                                          description: >-
                                            MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                            into consideration. The keys are used to lookup values from the incoming pod
                                            labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                            select the group of existing pods which pods will be taken into consideration for
                                            the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                            labels will be ignored. The default value is empty. The same key is forbidden to
                                            exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                            set when labelSelector isn't set.
                                          items:
                                            type: string
                                          type: array
                                        mismatchLabelKeys:
                                          description: >-
                                            MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                            into consideration. The keys are used to lookup values from the incoming pod
                                            labels, those key-value labels are merged with `labelSelector` as `key notin
                                            (value)` to select the group of existing pods which pods will be taken into
                                            consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                            incoming pod labels will be ignored. The default value is empty. The same key is
                                            forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                            cannot be set when labelSelector isn't set.
                                          items:
                                            type: string
                                          type: array
                                        namespaceSelector:
                                          description: >-
                                            A label query over the set of namespaces that the term applies to. The term is
                                            applied to the union of the namespaces selected by this field and the ones listed
                                            in the namespaces field. null selector and null or empty namespaces list means
                                            "this pod's namespace". An empty selector ({}) matches all namespaces.
                                          properties:
                                            matchExpressions:
                                              description: >-
                                                matchExpressions is a list of label selector requirements. The requirements are
                                                ANDed.
                                              items:
                                                description: >-
                                                  A label selector requirement is a selector that contains values, a key, and an
                                                  operator that relates the key and values.
                                                properties:
                                                  key:
                                                    description: key is the label key that the selector applies to.
                                                    type: string
                                                  operator:
                                                    description: >-
                                                      operator represents a key's relationship to a set of values. Valid operators
                                                      are In, NotIn, Exists and DoesNotExist.
                                                    type: string
                                                  values:
                                                    description: >-
                                                      values is an array of string values. If the operator is In or NotIn, the values
                                                      array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                      array must be empty. This array is replaced during a strategic merge patch.
                                                    items:
                                                      type: string
                                                    type: array
                                                required:
                                                - key
                                                - operator
                                                type: object
                                              type: array
                                            matchLabels:
                                              additionalProperties:
                                                type: string
                                              description: >-
                                                matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                                matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                                "key", the operator is "In", and the values array contains only "value". The
                                                requirements are ANDed.
                                              type: object
                                          type: object
                                        namespaces:
                                          description: >-
                                            namespaces specifies a static list of namespace names that the term applies to.
                                            The term is applied to the union of the namespaces listed in this field and the
                                            ones selected by namespaceSelector. null or empty namespaces list and null
                                            namespaceSelector means "this pod's namespace".
                                          items:
                                            type: string
                                          type: array
                                        topologyKey:
                                          description: >-
                                            This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                            the pods matching the labelSelector in the specified namespaces, where
                                            co-located is defined as running on a node whose value of the label with key topologyKey
                                            matches that of any node on which any of the selected pods is running. Empty
                                            topologyKey is not allowed.
                                          type: string
                                      required:
                                      - topologyKey
                                      type: object
                                    weight:
                                      description: >-
                                        weight associated with matching the corresponding podAffinityTerm, in the range
                                        1-100.
                                      format: int32
                                      maximum: 2147483647.0
                                      minimum: -2147483648.0
                                      type: integer
                                  required:
                                  - podAffinityTerm
                                  - weight
                                  type: object
                                type: array
                              requiredDuringSchedulingIgnoredDuringExecution:
                                description: >-
                                  If the anti-affinity requirements specified by this field are not met at
                                  scheduling time, the pod will not be scheduled onto the node. If the anti-affinity
                                  requirements specified by this field cease to be met at some point during pod
                                  execution (e.g. due to a pod label update), the system may or may not try to eventually
                                  evict the pod from its node. When there are multiple elements, the lists of nodes
                                  corresponding to each podAffinityTerm are intersected, i.e. all terms must be
                                  satisfied.
                                items:
                                  description: >-
                                    Defines a set of pods (namely those matching the labelSelector relative to the
                                    given namespace(s)) that this pod should be co-located (affinity) or not
                                    co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                    value of the label with key <topologyKey> matches that of any node on which a pod
                                    of the set of pods is running
                                  properties:
                                    labelSelector:
                                      description: >-
                                        A label query over a set of resources, in this case pods. If it's null, this
                                        PodAffinityTerm matches with no Pods.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    matchLabelKeys:
                                      description: >-
                                        MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                        select the group of existing pods which pods will be taken into consideration for
                                        the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                        labels will be ignored. The default value is empty. The same key is forbidden to
                                        exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                        set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    mismatchLabelKeys:
                                      description: >-
                                        MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key notin
                                        (value)` to select the group of existing pods which pods will be taken into
                                        consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                        incoming pod labels will be ignored. The default value is empty. The same key is
                                        forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                        cannot be set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    namespaceSelector:
                                      description: >-
                                        A label query over the set of namespaces that the term applies to. The term is
                                        applied to the union of the namespaces selected by this field and the ones listed
                                        in the namespaces field. null selector and null or empty namespaces list means
                                        "this pod's namespace". An empty selector ({}) matches all namespaces.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    namespaces:
                                      description: >-
                                        namespaces specifies a static list of namespace names that the term applies to.
                                        The term is applied to the union of the namespaces listed in this field and the
                                        ones selected by namespaceSelector. null or empty namespaces list and null
                                        namespaceSelector means "this pod's namespace".
                                      items:
                                        type: string
                                      type: array
                                    topologyKey:
                                      description: >-
                                        This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                        the pods matching the labelSelector in the specified namespaces, where
                                        co-located is defined as running on a node whose value of the label with key topologyKey
                                        matches that of any node on which any of the selected pods is running. Empty
                                        topologyKey is not allowed.
                                      type: string
                                  required:
                                  - topologyKey
                                  type: object
                                type: array
                            type: object
                        type: object
                      annotations:
                        additionalProperties:
                          type: string
                        description: Additional annotations for the pods.
                        maxProperties: 100
                        type: object
                      imagePullSecrets:
                        description: The Secrets with the credentials for pulling the image.
                        items:
                          description: >-
                            LocalObjectReference contains enough information to let you locate the
                            referenced object inside the same namespace.
                          properties:
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                          required:
                          - name
                          type: object
                        maxItems: 100
                        nullable: true
                        type: array
                      labels:
                        additionalProperties:
                          type: string
                        description: Additional labels for the pods.
                        maxProperties: 100
                        type: object
                      nodeSelector:
                        additionalProperties:
                          type: string
                        description: The labels that a node must have to run the pods.
                        maxProperties: 100
                        nullable: true
                        type: object
                      priorityClassName:
                        description: The name of the pods' PriorityClass.
                        nullable: true
                        type: string
                      resources:
                        description: >-
                          The container's resources. By default it requests 50m of CPU and 128Mi of
                          memory.
                        nullable: true
                        properties:
                          limits:
                            additionalProperties:
                              description: A resource quantity, such as 500m, 2 or 0.5.
                              maxItems: 0
                              maxProperties: 0
                              not:
                                enum:
                                - true
                                - false
                                - {}
                                - []
                              pattern: ^ *[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$
                              x-kubernetes-preserve-unknown-fields: true
                            description: The most resources that the container may use.
                            type: object
                          requests:
                            additionalProperties:
                              description: A resource quantity, such as 500m, 2 or 0.5.
                              maxItems: 0
                              maxProperties: 0
                              not:
                                enum:
                                - true
                                - false
                                - {}
                                - []
                              pattern: ^ *[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$
                              x-kubernetes-preserve-unknown-fields: true
                            description: "The resources that the container requests, such as cpu: 500m."
                            type: object
                        type: object
                      securityContext:
                        description: >-
                          The pods' security context. It replaces the default user and group, 65532. Set
                          it to {} to let admission assign them, as OpenShift requires.
                        nullable: true
                        properties:
                          appArmorProfile:
                            description: >-
                              appArmorProfile is the AppArmor options to use by the containers in this pod.
                              Note that this field cannot be set when spec.os.name is windows.
                            properties:
                              localhostProfile:
                                description: >-
                                  localhostProfile indicates a profile loaded on the node that should be used.
                                  The profile must be preconfigured on the node to work. Must match the loaded name
                                  of the profile. Must be set if and only if type is "Localhost".
                                type: string
                              type:
                                description: |-
                                  type indicates which kind of AppArmor profile will be applied. Valid options are:
                                    Localhost - a profile pre-loaded on the node.
                                    RuntimeDefault - the container runtime's default profile.
                                    Unconfined - no AppArmor enforcement.
                                type: string
                            required:
                            - type
                            type: object
                          fsGroup:
                            description: |-
                              A special supplemental group that applies to all containers in a pod. Some volume types allow the Kubelet to change the ownership of that volume to be owned by the pod:

                              1. The owning GID will be the FSGroup 2. The setgid bit is set (new files created in the volume will be owned by FSGroup) 3. The permission bits are OR'd with rw-rw----

                              If unset, the Kubelet will not modify the ownership and permissions of any volume. Note that this field cannot be set when spec.os.name is windows.
                            format: int64
                            type: integer
                          fsGroupChangePolicy:
                            description: "fsGroupChangePolicy defines behavior of changing ownership and permission of the volume before being exposed inside Pod. This field will only apply to volume types which support fsGroup based ownership(and permissions). It will have no effect on ephemeral volume types such as: secret, configmaps and emptydir. Valid values are \"OnRootMismatch\" and \"Always\". If not specified, \"Always\" is used. Note that this field cannot be set when spec.os.name is windows."
                            type: string
                          runAsGroup:
                            description: >-
                              The GID to run the entrypoint of the container process. Uses runtime default if
                              unset. May also be set in SecurityContext.  If set in both SecurityContext and
                              PodSecurityContext, the value specified in SecurityContext takes precedence for
                              that container. Note that this field cannot be set when spec.os.name is windows.
                            format: int64
                            type: integer
                          runAsNonRoot:
                            description: >-
                              Indicates that the container must run as a non-root user. If true, the Kubelet
                              will validate the image at runtime to ensure that it does not run as UID 0 (root)
                              and fail to start the container if it does. If unset or false, no such
                              validation will be performed. May also be set in SecurityContext.  If set in both
                              SecurityContext and PodSecurityContext, the value specified in SecurityContext takes
                              precedence.
                            type: boolean
                          runAsUser:
                            description: >-
                              The UID to run the entrypoint of the container process. Defaults to user
                              specified in image metadata if unspecified. May also be set in SecurityContext.  If set
                              in both SecurityContext and PodSecurityContext, the value specified in
                              SecurityContext takes precedence for that container. Note that this field cannot be set
                              when spec.os.name is windows.
                            format: int64
                            type: integer
                          seLinuxChangePolicy:
                            description: |-
                              seLinuxChangePolicy defines how the container's SELinux label is applied to all volumes used by the Pod. It has no effect on nodes that do not support SELinux or to volumes does not support SELinux. Valid values are "MountOption" and "Recursive".

                              "Recursive" means relabeling of all files on all Pod volumes by the container runtime. This may be slow for large volumes, but allows mixing privileged and unprivileged Pods sharing the same volume on the same node.

                              "MountOption" mounts all eligible Pod volumes with `-o context` mount option. This requires all Pods that share the same volume to use the same SELinux label. It is not possible to share the same volume among privileged and unprivileged Pods. Eligible volumes are in-tree FibreChannel and iSCSI volumes, and all CSI volumes whose CSI driver announces SELinux support by setting spec.seLinuxMount: true in their CSIDriver instance. Other volumes are always re-labelled recursively. "MountOption" value is allowed only when SELinuxMount feature gate is enabled.

                              If not specified and SELinuxMount feature gate is enabled, "MountOption" is used. If not specified and SELinuxMount feature gate is disabled, "MountOption" is used for ReadWriteOncePod volumes and "Recursive" for all other volumes.

                              This field affects only Pods that have SELinux label set, either in PodSecurityContext or in SecurityContext of all containers.

                              All Pods that use the same volume should use the same seLinuxChangePolicy, otherwise some pods can get stuck in ContainerCreating state. Note that this field cannot be set when spec.os.name is windows.
                            type: string
                          seLinuxOptions:
                            description: >-
                              The SELinux context to be applied to all containers. If unspecified, the
                              container runtime will allocate a random SELinux context for each container.  May also
                              be set in SecurityContext.  If set in both SecurityContext and
                              PodSecurityContext, the value specified in SecurityContext takes precedence for that container.
                              Note that this field cannot be set when spec.os.name is windows.
                            properties:
                              level:
                                description: Level is SELinux level label that applies to the container.
                                type: string
                              role:
                                description: Role is a SELinux role label that applies to the container.
                                type: string
                              type:
                                description: Type is a SELinux type label that applies to the container.
                                type: string
                              user:
                                description: User is a SELinux user label that applies to the container.
                                type: string
                            type: object
                          seccompProfile:
                            description: >-
                              The seccomp options to use by the containers in this pod. Note that this field
                              cannot be set when spec.os.name is windows.
                            properties:
                              localhostProfile:
                                description: >-
                                  localhostProfile indicates a profile defined in a file on the node should be
                                  used. The profile must be preconfigured on the node to work. Must be a descending
                                  path, relative to the kubelet's configured seccomp profile location. Must be set
                                  if type is "Localhost". Must NOT be set for any other type.
                                type: string
                              type:
                                description: |-
                                  type indicates which kind of seccomp profile will be applied. Valid options are:

                                  Localhost - a profile defined in a file on the node should be used. RuntimeDefault - the container runtime default profile should be used. Unconfined - no profile should be applied.
                                type: string
                            required:
                            - type
                            type: object
                          supplementalGroups:
                            description: >-
                              A list of groups applied to the first process run in each container, in
                              addition to the container's primary GID and fsGroup (if specified).  If the
                              SupplementalGroupsPolicy feature is enabled, the supplementalGroupsPolicy field determines
                              whether these are in addition to or instead of any group memberships defined in the
                              container image. If unspecified, no additional groups are added, though group
                              memberships defined in the container image may still be used, depending on the
                              supplementalGroupsPolicy field. Note that this field cannot be set when spec.os.name
                              is windows.
                            items:
                              format: int64
                              type: integer
                            type: array
                          supplementalGroupsPolicy:
                            description: >-
                              Defines how supplemental groups of the first container processes are
                              calculated. Valid values are "Merge" and "Strict". If not specified, "Merge" is used.
                              (Alpha) Using the field requires the SupplementalGroupsPolicy feature gate to be
                              enabled and the container runtime must implement support for this feature. Note that
                              this field cannot be set when spec.os.name is windows.
                            type: string
                          sysctls:
                            description: >-
                              Sysctls hold a list of namespaced sysctls used for the pod. Pods with
                              unsupported sysctls (by the container runtime) might fail to launch. Note that this field
                              cannot be set when spec.os.name is windows.
                            items:
                              description: Sysctl defines a kernel parameter to be set
                              properties:
                                name:
                                  description: Name of a property to set
                                  type: string
                                value:
                                  description: Value of a property to set
                                  type: string
                              required:
                              - name
                              - value
                              type: object
                            type: array
                          windowsOptions:
                            description: >-
                              The Windows specific settings applied to all containers. If unspecified, the
                              options within a container's SecurityContext will be used. If set in both
                              SecurityContext and PodSecurityContext, the value specified in SecurityContext takes
                              precedence. Note that this field cannot be set when spec.os.name is linux.
                            properties:
                              gmsaCredentialSpec:
                                description: >-
                                  GMSACredentialSpec is where the GMSA admission webhook
                                  (https://github.com/kubernetes-sigs/windows-gmsa) inlines the contents of the GMSA credential spec named
                                  by the GMSACredentialSpecName field.
                                type: string
                              gmsaCredentialSpecName:
                                description: GMSACredentialSpecName is the name of the GMSA credential spec to use.
                                type: string
                              hostProcess:
                                description: >-
                                  HostProcess determines if a container should be run as a 'Host Process'
                                  container. All of a Pod's containers must have the same effective HostProcess value (it
                                  is not allowed to have a mix of HostProcess containers and non-HostProcess
                                  containers). In addition, if HostProcess is true then HostNetwork must also be set to
                                  true.
                                type: boolean
                              runAsUserName:
                                description: >-
                                  The UserName in Windows to run the entrypoint of the container process.
                                  Defaults to the user specified in image metadata if unspecified. May also be set in
                                  PodSecurityContext. If set in both SecurityContext and PodSecurityContext, the value
                                  specified in SecurityContext takes precedence.
                                type: string
                            type: object
                        type: object
                      tolerations:
                        description: The pods' tolerations.
                        items:
                          description: >-
                            The pod this Toleration is attached to tolerates any taint that matches the
                            triple <key,value,effect> using the matching operator <operator>.
                          properties:
                            effect:
                              description: >-
                                Effect indicates the taint effect to match. Empty means match all taint
                                effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                              type: string
                            key:
                              description: >-
                                Key is the taint key that the toleration applies to. Empty means match all
                                taint keys. If the key is empty, operator must be Exists; this combination means to
                                match all values and all keys.
                              type: string
                            operator:
                              description: >-
                                Operator represents a key's relationship to the value. Valid operators are
                                Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                                that a pod can tolerate all taints of a particular category.
                              type: string
                            tolerationSeconds:
                              description: >-
                                TolerationSeconds represents the period of time the toleration (which must be
                                of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                                default, it is not set, which means tolerate the taint forever (do not evict). Zero
                                and negative values will be treated as 0 (evict immediately) by the system.
                              format: int64
                              type: integer
                            value:
                              description: >-
                                Value is the taint value the toleration matches to. If the operator is Exists,
                                the value should be empty, otherwise just a regular string.
                              type: string
                          type: object
                        maxItems: 100
                        nullable: true
                        type: array
                      topologySpreadConstraints:
                        description: The pods' topology spread constraints.
                        items:
                          description: >-
                            TopologySpreadConstraint specifies how to spread matching pods among the given
                            topology.
                          properties:
                            labelSelector:
                              description: >-
                                LabelSelector is used to find matching pods. Pods that match this label
                                selector are counted to determine the number of pods in their corresponding topology
                                domain.
                              properties:
                                matchExpressions:
                                  description: >-
                                    matchExpressions is a list of label selector requirements. The requirements are
                                    ANDed.
                                  items:
                                    description: >-
                                      A label selector requirement is a selector that contains values, a key, and an
                                      operator that relates the key and values.
                                    properties:
                                      key:
                                        description: key is the label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: >-
                                          operator represents a key's relationship to a set of values. Valid operators
                                          are In, NotIn, Exists and DoesNotExist.
                                        type: string
                                      values:
                                        description: >-
                                          values is an array of string values. If the operator is In or NotIn, the values
                                          array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                          array must be empty. This array is replaced during a strategic merge patch.
                                        items:
                                          type: string
                                        type: array
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                matchLabels:
                                  additionalProperties:
                                    type: string
                                  description: >-
                                    matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                    matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                    "key", the operator is "In", and the values array contains only "value". The
                                    requirements are ANDed.
                                  type: object
                              type: object
                            matchLabelKeys:
                              description: |-
                                MatchLabelKeys is a set of pod label keys to select the pods over which spreading will be calculated. The keys are used to lookup values from the incoming pod labels, those key-value labels are ANDed with labelSelector to select the group of existing pods over which spreading will be calculated for the incoming pod. The same key is forbidden to exist in both MatchLabelKeys and LabelSelector. MatchLabelKeys cannot be set when LabelSelector isn't set. Keys that don't exist in the incoming pod labels will be ignored. A null or empty list means only match against labelSelector.

                                This is a beta field and requires the MatchLabelKeysInPodTopologySpread feature gate to be enabled (enabled by default).
                              items:
                                type: string
                              type: array
                            maxSkew:
                              description: "MaxSkew describes the degree to which pods may be unevenly distributed. When `whenUnsatisfiable=DoNotSchedule`, it is the maximum permitted difference between the number of matching pods in the target topology and the global minimum. The global minimum is the minimum number of matching pods in an eligible domain or zero if the number of eligible domains is less than MinDomains. For example, in a 3-zone cluster, MaxSkew is set to 1, and pods with the same labelSelector spread as 2/2/1: In this case, the global minimum is 1. | zone1 | zone2 | zone3 | |  P P  |  P P  |   P   | - if MaxSkew is 1, incoming pod can only be scheduled to zone3 to become 2/2/2; scheduling it onto zone1(zone2) would make the ActualSkew(3-1) on zone1(zone2) violate MaxSkew(1). - if MaxSkew is 2, incoming pod can be scheduled onto any zone. When `whenUnsatisfiable=ScheduleAnyway`, it is used to give higher precedence to topologies that satisfy it. It's a required field. Default value is 1 and 0 is not allowed."
                              format: int32
                              maximum: 2147483647.0
                              minimum: -2147483648.0
                              type: integer
                            minDomains:
                              description: |-
                                MinDomains indicates a minimum number of eligible domains. When the number of eligible domains with matching topology keys is less than minDomains, Pod Topology Spread treats "global minimum" as 0, and then the calculation of Skew is performed. And when the number of eligible domains with matching topology keys equals or greater than minDomains, this value has no effect on scheduling. As a result, when the number of eligible domains is less than minDomains, scheduler won't schedule more than maxSkew Pods to those domains. If value is nil, the constraint behaves as if MinDomains is equal to 1. Valid values are integers greater than 0. When value is not nil, WhenUnsatisfiable must be DoNotSchedule.

                                For example, in a 3-zone cluster, MaxSkew is set to 2, MinDomains is set to 5 and pods with the same labelSelector spread as 2/2/2: | zone1 | zone2 | zone3 | |  P P  |  P P  |  P P  | The number of domains is less than 5(MinDomains), so "global minimum" is treated as 0. In this situation, new pod with the same labelSelector cannot be scheduled, because computed skew will be 3(3 - 0) if new Pod is scheduled to any of the three zones, it will violate MaxSkew.
                              format: int32
                              maximum: 2147483647.0
                              minimum: -2147483648.0
                              type: integer
                            nodeAffinityPolicy:
                              description: |-
                                NodeAffinityPolicy indicates how we will treat Pod's nodeAffinity/nodeSelector when calculating pod topology spread skew. Options are: - Honor: only nodes matching nodeAffinity/nodeSelector are included in the calculations. - Ignore: nodeAffinity/nodeSelector are ignored. All nodes are included in the calculations.

                                If this value is nil, the behavior is equivalent to the Honor policy.
                              type: string
                            nodeTaintsPolicy:
                              description: |-
                                NodeTaintsPolicy indicates how we will treat node taints when calculating pod topology spread skew. Options are: - Honor: nodes without taints, along with tainted nodes for which the incoming pod has a toleration, are included. - Ignore: node taints are ignored. All nodes are included.

                                If this value is nil, the behavior is equivalent to the Ignore policy.
                              type: string
                            topologyKey:
                              description: >-
                                TopologyKey is the key of node labels. Nodes that have a label with this key
                                and identical values are considered to be in the same topology. We consider each
                                <key, value> as a "bucket", and try to put balanced number of pods into each
                                bucket. We define a domain as a particular instance of a topology. Also, we define an
                                eligible domain as a domain whose nodes meet the requirements of
                                nodeAffinityPolicy and nodeTaintsPolicy. e.g. If TopologyKey is "kubernetes.io/hostname", each
                                Node is a domain of that topology. And, if TopologyKey is
                                "topology.kubernetes.io/zone", each zone is a domain of that topology. It's a required field.
                              type: string
                            whenUnsatisfiable:
                              description: |-
                                WhenUnsatisfiable indicates how to deal with a pod if it doesn't satisfy the spread constraint. - DoNotSchedule (default) tells the scheduler not to schedule it. - ScheduleAnyway tells the scheduler to schedule the pod in any location,
                                  but giving higher precedence to topologies that would help reduce the
                                  skew.
                                A constraint is considered "Unsatisfiable" for an incoming pod if and only if every possible node assignment for that pod would violate "MaxSkew" on some topology. For example, in a 3-zone cluster, MaxSkew is set to 1, and pods with the same labelSelector spread as 3/1/1: | zone1 | zone2 | zone3 | | P P P |   P   |   P   | If WhenUnsatisfiable is set to DoNotSchedule, incoming pod can only be scheduled to zone2(zone3) to become 3/2/1(3/1/2) as ActualSkew(2-1) on zone2(zone3) satisfies MaxSkew(1). In other words, the cluster can still be imbalanced, but scheduler won't make it *more* imbalanced. It's a required field.
                              type: string
                          required:
                          - maxSkew
                          - topologyKey
                          - whenUnsatisfiable
                          type: object
                        maxItems: 100
                        nullable: true
                        type: array
                    type: object
                  progressDeadline:
                    default: 10m
                    description: >-
                      How long a change may take before it is reported as stuck. After that, a newer
                      value of replicas replaces the one in progress.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                  replicas:
                    default: 3
                    description: The number of voting members. 0 stops all members and keeps their data.
                    format: int32
                    maximum: 9.0
                    minimum: 0.0
                    type: integer
                  storage:
                    default:
                      ephemeral: false
                    description: Where each member keeps its data.
                    properties:
                      ephemeral:
                        default: false
                        description: Keeps each member's data in an emptyDir, which is lost with its pod.
                        type: boolean
                      size:
                        description: >-
                          The size of each member's PersistentVolumeClaim, 10Gi by default. With
                          ephemeral, it is the size limit of the emptyDir.
                        maxLength: 32
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                          rule: "type(self) in [int] ? self >= 1 : self.matches('^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$')"
                      storageClassName:
                        description: >-
                          The StorageClass of the PersistentVolumeClaims. If omitted, the default
                          StorageClass is used.
                        maxLength: 253
                        nullable: true
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: of storage only size may change; make a new cluster, and migrate the tenants
                      rule: >-
                        self.ephemeral == oldSelf.ephemeral && has(self.storageClassName) ==
                        has(oldSelf.storageClassName) && (!has(self.storageClassName) || self.storageClassName ==
                        oldSelf.storageClassName)
                    - message: >-
                        storage.size cannot shrink (omitted, it counts as 10Gi, or 5Gi if ephemeral);
                        make a new cluster, and migrate the tenants
                      rule: "(has(self.size) && (type(self.size) != int && !isQuantity(self.size))) || !(has(self.size) ? (type(self.size) == int ? quantity('0').add(int(self.size)) : quantity(self.size)) : quantity(self.ephemeral ? '5Gi' : '10Gi')).isLessThan((has(oldSelf.size) ? (type(oldSelf.size) == int ? quantity('0').add(int(oldSelf.size)) : quantity(oldSelf.size)) : quantity(self.ephemeral ? '5Gi' : '10Gi')))"
                    - message: ephemeral storage has no storageClassName; remove one of the two
                      rule: "!self.ephemeral || !has(self.storageClassName)"
                    - message: >-
                        storage.size must be 10Mi or more; a bare number counts bytes, so write it like
                        10Gi
                      optionalOldSelf: true
                      rule: "(oldSelf.hasValue() && oldSelf.value() == self) || !has(self.size) || (type(self.size) != int && !isQuantity(self.size)) || !(type(self.size) == int ? quantity('0').add(int(self.size)) : quantity(self.size)).isLessThan(quantity('10Mi'))"
                  tenantAccess:
                    description: "How new tenants are served if there is no gatewayRef: Direct, or by the Gateway named default, which the operator makes. The default is Gateway for a cluster that was made while the operator could run one."
                    enum:
                    - Direct
                    - Gateway
                    type: string
                  tls:
                    default:
                      caDuration: 87600h
                      certificateDuration: 2160h
                      client: Mutual
                      peer: Mutual
                    description: How clients and members secure their connections.
                    properties:
                      adminSecretRef:
                        description: "The Secret with root's credentials: a password, a tls.crt and tls.key with the common name root, or both. The operator generates what is missing."
                        nullable: true
                        properties:
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      caDuration:
                        default: 87600h
                        description: >-
                          The lifetime of the CAs that the operator generates. It rotates them after two
                          thirds of this time.
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                          rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                      certificateDuration:
                        default: 2160h
                        description: >-
                          The lifetime of the server, peer and admin certificates that the operator
                          issues. It renews them after two thirds of this time.
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                          rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                      client:
                        default: Mutual
                        description: >-
                          TLS for clients. Mutual requires a certificate from every client. ServerOnly
                          encrypts, and clients log in with passwords. Disabled does not encrypt. It cannot
                          be changed.
                        enum:
                        - Mutual
                        - ServerOnly
                        - Disabled
                        type: string
                      peer:
                        default: Mutual
                        description: >-
                          TLS between members. Mutual encrypts and requires certificates. Disabled does
                          neither. It cannot be changed.
                        enum:
                        - Mutual
                        - Disabled
                        type: string
                      peerSecretRef:
                        description: >-
                          The Secret with the tls.crt, tls.key and ca.crt that members present to each
                          other. Their CA must sign nothing else. By default the operator issues and renews
                          them.
                        nullable: true
                        properties:
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      serverSecretRef:
                        description: >-
                          The Secret with the tls.crt, tls.key and ca.crt that members present to
                          clients. By default the operator issues and renews them.
                        nullable: true
                        properties:
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        tls.client and tls.peer are immutable; make a new cluster, and migrate the
                        tenants
                      rule: self.client == oldSelf.client && self.peer == oldSelf.peer
                    - message: "serverSecretRef has no use with client: Disabled; remove one of the two"
                      rule: "!has(self.serverSecretRef) || self.client != 'Disabled'"
                    - message: "peerSecretRef has no use with peer: Disabled; remove one of the two"
                      rule: "!has(self.peerSecretRef) || self.peer != 'Disabled'"
                  version:
                    description: >-
                      The etcd version, such as 3.6.18. It must be 3.5 or later, and can be raised by
                      one minor version at a time.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: version must be a full etcd release of 3.5 or later, such as 3.6.18
                      rule: self.matches('^v?3[.]([5-9]|[1-9][0-9])[.][0-9]{1,4}(-[a-z0-9.]+)?$')
                required:
                - version
                type: object
                x-kubernetes-validations:
                - message: "replicas: 0 would lose the data of ephemeral storage; delete the cluster instead"
                  rule: self.replicas > 0 || !self.storage.ephemeral
                - message: bootstrap needs a claim to prepare; remove it, or storage.ephemeral
                  rule: "!has(self.bootstrap) || !self.storage.ephemeral"
              maxTenants:
                description: >-
                  The number of tenants at which the operator stops placing more here. By default
                  there is no limit.
                format: int64
                minimum: 0.0
                nullable: true
                type: integer
              ownerId:
                description: >-
                  Identifies this Kubernetes cluster as the owner of its tenants in etcd. The
                  default is the UID of the kube-system namespace.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              tenantCertificates:
                description: Lets the operator issue client certificates to tenants.
                nullable: true
                properties:
                  caSecretRef:
                    description: >-
                      The Secret with the tls.crt and tls.key of the issuing CA. etcd must trust this
                      CA for clients, and not for peers. A managed cluster has a CA of its own.
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                  duration:
                    default: 2160h
                    description: >-
                      The lifetime of a tenant's certificate. The operator renews it after two thirds
                      of this time.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                type: object
                x-kubernetes-validations:
                - message: duration must be 5s or longer
                  rule: duration(self.duration) >= duration('5s')
              tenantLimits:
                description: Limits on the load of each tenant that a gateway serves.
                nullable: true
                properties:
                  leases:
                    description: The leases. By default a tenant can have 100,000.
                    format: int64
                    maximum: 1000000000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  readBytesPerSecond:
                    description: >-
                      The bytes of replies and watch events in each second, such as 64Mi. Further
                      ones are delayed.
                    maxLength: 32
                    nullable: true
                    pattern: ^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                      rule: "type(self) in [int] ? self >= 1 : !self.endsWith('B') && !self.endsWith('b') && !self.endsWith('K') && !self.endsWith('m') && !self.endsWith('g') && !self.endsWith('ki') && !self.endsWith('mi') && !self.endsWith('gi') && !self.endsWith(' Ki') && !self.endsWith(' Mi') && !self.endsWith(' Gi') && !self.endsWith(' M') && !self.endsWith(' G')"
                  requestsPerSecond:
                    description: >-
                      The calls in each second. Further calls are delayed. Lease renewals do not
                      count.
                    format: int64
                    maximum: 1000000000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  watches:
                    description: The open watches. By default a tenant can have 20,000 on each replica.
                    format: int64
                    maximum: 1000000000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  writeBytesPerSecond:
                    description: The bytes written in each second, such as 4Mi. Further writes are delayed.
                    maxLength: 32
                    nullable: true
                    pattern: ^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                      rule: "type(self) in [int] ? self >= 1 : !self.endsWith('B') && !self.endsWith('b') && !self.endsWith('K') && !self.endsWith('m') && !self.endsWith('g') && !self.endsWith('ki') && !self.endsWith('mi') && !self.endsWith('gi') && !self.endsWith(' Ki') && !self.endsWith(' Mi') && !self.endsWith(' Gi') && !self.endsWith(' M') && !self.endsWith(' G')"
                type: object
              tenantOverrides:
                description: Sets the key prefix, the quota or the limits of individual tenants.
                items:
                  description: Settings for one tenant that replace the cluster's defaults.
                  properties:
                    limits:
                      description: The tenant's limits. Each one that is set replaces that of tenantLimits.
                      nullable: true
                      properties:
                        leases:
                          description: The leases. By default a tenant can have 100,000.
                          format: int64
                          maximum: 1000000000.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        readBytesPerSecond:
                          description: >-
                            The bytes of replies and watch events in each second, such as 64Mi. Further
                            ones are delayed.
                          maxLength: 32
                          nullable: true
                          pattern: ^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations:
                          - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                            rule: "type(self) in [int] ? self >= 1 : !self.endsWith('B') && !self.endsWith('b') && !self.endsWith('K') && !self.endsWith('m') && !self.endsWith('g') && !self.endsWith('ki') && !self.endsWith('mi') && !self.endsWith('gi') && !self.endsWith(' Ki') && !self.endsWith(' Mi') && !self.endsWith(' Gi') && !self.endsWith(' M') && !self.endsWith(' G')"
                        requestsPerSecond:
                          description: >-
                            The calls in each second. Further calls are delayed. Lease renewals do not
                            count.
                          format: int64
                          maximum: 1000000000.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        watches:
                          description: The open watches. By default a tenant can have 20,000 on each replica.
                          format: int64
                          maximum: 1000000000.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        writeBytesPerSecond:
                          description: The bytes written in each second, such as 4Mi. Further writes are delayed.
                          maxLength: 32
                          nullable: true
                          pattern: ^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations:
                          - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                            rule: "type(self) in [int] ? self >= 1 : !self.endsWith('B') && !self.endsWith('b') && !self.endsWith('K') && !self.endsWith('m') && !self.endsWith('g') && !self.endsWith('ki') && !self.endsWith('mi') && !self.endsWith('gi') && !self.endsWith(' Ki') && !self.endsWith(' Mi') && !self.endsWith(' Gi') && !self.endsWith(' M') && !self.endsWith(' G')"
                      type: object
                    name:
                      description: The tenant's name.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    namespace:
                      description: The tenant's namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    prefix:
                      description: >-
                        The tenant's key prefix. The tenant adopts any keys already under it. A missing
                        trailing slash is added. An existing tenant keeps its current prefix.
                      maxLength: 512
                      nullable: true
                      type: string
                    quotaBytes:
                      description: The tenant's quota. It replaces tenantQuota.bytes.
                      maxLength: 32
                      nullable: true
                      pattern: ^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations:
                      - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                        rule: "type(self) in [int] ? self >= 1 : !self.endsWith('B') && !self.endsWith('b') && !self.endsWith('K') && !self.endsWith('m') && !self.endsWith('g') && !self.endsWith('ki') && !self.endsWith('mi') && !self.endsWith('gi') && !self.endsWith(' Ki') && !self.endsWith(' Mi') && !self.endsWith(' Gi') && !self.endsWith(' M') && !self.endsWith(' G')"
                  required:
                  - name
                  - namespace
                  type: object
                maxItems: 1000
                type: array
                x-kubernetes-list-map-keys:
                - namespace
                - name
                x-kubernetes-list-type: map
              tenantQuota:
                description: A limit on each tenant's size. By default there is none.
                nullable: true
                properties:
                  action:
                    default: Warn
                    description: >-
                      What happens to a tenant over its quota. Warn only reports it. ReadOnly also
                      blocks a direct tenant's writes, deletes and lease renewals. Through a gateway it
                      refuses just the puts that would pass the quota.
                    enum:
                    - Warn
                    - ReadOnly
                    type: string
                  bytes:
                    description: The maximum total size of a tenant's keys and values, such as 1Gi.
                    maxLength: 32
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B"
                      rule: "type(self) in [int] ? self >= 1 : self.matches('^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$')"
                type: object
              unschedulable:
                description: >-
                  Keeps the operator from placing tenants here, by a clusterSelector or a drain.
                  A clusterRef still works.
                nullable: true
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: give either both endpoints and authSecretRef, or managed
              rule: >-
                has(self.endpoints) != has(self.managed) && has(self.authSecretRef) !=
                has(self.managed)
            - message: "gatewayRef contradicts managed.tenantAccess: Direct; remove one of them"
              rule: "!has(self.gatewayRef) || !has(self.managed) || !has(self.managed.tenantAccess) || self.managed.tenantAccess != 'Direct'"
            - message: managed cannot be added or removed; make a new cluster, and migrate the tenants
              rule: has(self.managed) == has(oldSelf.managed)
            - message: "tenantCertificates needs managed.tls.client: Mutual"
              rule: "!has(self.managed) || !has(self.tenantCertificates) || self.managed.tls.client == 'Mutual'"
          status:
            default:
              observedGeneration: -1
            description: The state of the etcd as last observed.
            nullable: true
            properties:
              alarms:
                default: []
                description: The active etcd alarms, such as NOSPACE.
                items:
                  type: string
                type: array
              backup:
                description: The times that the backups can restore.
                nullable: true
                properties:
                  earlierWindows:
                    description: The ten longest of the earlier windows. The time between two windows is a gap.
                    items:
                      description: A span of time in which every second can be restored.
                      properties:
                        from:
                          description: The first second.
                          format: date-time
                          type: string
                        until:
                          description: The last second.
                          format: date-time
                          type: string
                      required:
                      - from
                      - until
                      type: object
                    type: array
                  lastBase:
                    description: When the newest base was taken.
                    format: date-time
                    nullable: true
                    type: string
                  lastVerified:
                    description: When a base was last read back and found whole.
                    format: date-time
                    nullable: true
                    type: string
                  recoverableFrom:
                    description: The start of the latest window. Every second of a window can be restored.
                    format: date-time
                    nullable: true
                    type: string
                  recoverableUntil:
                    description: >-
                      The end of that window. It moves at most once a minute, and stands still while
                      nothing is written to etcd.
                    format: date-time
                    nullable: true
                    type: string
                type: object
              clusterId:
                description: "etcd's own cluster ID. It is not unique: two etcds with default settings share one."
                nullable: true
                type: string
              conditions:
                description: The Ready condition, and warnings about health and security.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              dbSize:
                description: The rounded size of the largest database among the members.
                nullable: true
                type: string
              fullAtBytes:
                description: "Set during a NOSPACE alarm: etcd's quota in bytes, or the database size at the alarm if etcd does not report its quota."
                format: int64
                nullable: true
                type: integer
              heldSecret:
                description: >-
                  The admin Secret that carries this cluster's finalizer. The operator needs that
                  Secret to revoke tenants.
                nullable: true
                type: string
              leader:
                description: The name of the member that is the leader.
                nullable: true
                type: string
              leftovers:
                description: The keys that no tenant of this cluster uses, as of the last resync.
                nullable: true
                properties:
                  largest:
                    default: []
                    description: The 100 largest of all these.
                    items:
                      description: The keys that one tenant has left.
                      properties:
                        kind:
                          description: Retained, Stale or Orphaned.
                          enum:
                          - Retained
                          - Stale
                          - Orphaned
                          type: string
                        tenant:
                          description: The tenant's namespace and name.
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                            namespace:
                              description: The object's namespace.
                              maxLength: 63
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                              type: string
                          required:
                          - name
                          - namespace
                          type: object
                        token:
                          description: The value of the annotation etcdetcetc.io/purge that deletes these very keys.
                          type: string
                        usage:
                          description: Their size.
                          properties:
                            bytes:
                              description: The total size of the keys and values in bytes, without history.
                              format: int64
                              type: integer
                            keys:
                              description: The number of keys.
                              format: int64
                              type: integer
                          required:
                          - bytes
                          - keys
                          type: object
                      required:
                      - kind
                      - tenant
                      - token
                      - usage
                      type: object
                    type: array
                  orphaned:
                    default:
                      bytes: 0
                      keys: 0
                    description: >-
                      The keys of tenants that have no EtcdTenant and were not deleted, as after a
                      rebuild of Kubernetes.
                    properties:
                      bytes:
                        description: The total size of the keys and values in bytes, without history.
                        format: int64
                        type: integer
                      keys:
                        description: The number of keys.
                        format: int64
                        type: integer
                    required:
                    - bytes
                    - keys
                    type: object
                  retained:
                    default:
                      bytes: 0
                      keys: 0
                    description: The keys that deleted tenants have retained.
                    properties:
                      bytes:
                        description: The total size of the keys and values in bytes, without history.
                        format: int64
                        type: integer
                      keys:
                        description: The number of keys.
                        format: int64
                        type: integer
                    required:
                    - bytes
                    - keys
                    type: object
                  stale:
                    default:
                      bytes: 0
                      keys: 0
                    description: The copies that migrations have left.
                    properties:
                      bytes:
                        description: The total size of the keys and values in bytes, without history.
                        format: int64
                        type: integer
                      keys:
                        description: The number of keys.
                        format: int64
                        type: integer
                    required:
                    - bytes
                    - keys
                    type: object
                type: object
              managed:
                description: >-
                  The operator's record of a managed cluster's members and of changes in
                  progress. Never edit it.
                nullable: true
                properties:
                  backoff:
                    description: Set while new members keep failing. It delays adding the next member.
                    nullable: true
                    properties:
                      cause:
                        description: Why the last member failed.
                        type: string
                      failures:
                        description: The number of new members in a row that failed and were removed.
                        format: uint32
                        minimum: 0.0
                        type: integer
                      lastFailure:
                        description: When the last failed member was removed.
                        format: date-time
                        type: string
                    required:
                    - cause
                    - failures
                    - lastFailure
                    type: object
                  defaultGateway:
                    description: >-
                      Whether tenantAccess defaults to Gateway. It is decided when the cluster is
                      made.
                    type: boolean
                  domain:
                    description: The DNS domain in the members' URLs.
                    type: string
                  members:
                    description: >-
                      The members, including those that have yet to join and those that are being
                      cleaned up.
                    items:
                      description: The operator's record of one member.
                      properties:
                        keepClaim:
                          description: >-
                            Whether the member's PersistentVolumeClaim is kept after its removal, because
                            it may hold data that no other member has.
                          type: boolean
                        lost:
                          description: Whether the member's data is gone or damaged.
                          type: boolean
                        name:
                          description: >-
                            The name of the member, and of its EtcdMember, StatefulSet, ConfigMap and
                            PersistentVolumeClaim.
                          type: string
                        restart:
                          description: >-
                            The operator's last restart of the member. It is absent once the restart has
                            taken effect.
                          nullable: true
                          properties:
                            count:
                              description: The number of pods that were deleted for this goal.
                              format: uint32
                              minimum: 0.0
                              type: integer
                            goal:
                              description: The revision or the recovery stage that the next pod should run.
                              type: string
                            podUid:
                              description: The UID of the pod that was deleted.
                              type: string
                          required:
                          - count
                          - goal
                          - podUid
                          type: object
                        revisionBump:
                          description: How much the member's restore adds to etcd's revision.
                          format: int64
                          nullable: true
                          type: integer
                        stage:
                          description: The member's stage in its lifecycle, such as Learning or Voting.
                          enum:
                          - Seeding
                          - Restoring
                          - Restored
                          - Joining
                          - Learning
                          - Promoting
                          - Voting
                          - Leaving
                          - Removed
                          - Fenced
                          - Surviving
                          - Forcing
                          - Source
                          - Settling
                          type: string
                        trouble:
                          description: Why the member last failed to run. It is absent once the member runs again.
                          nullable: true
                          type: string
                        volumeUid:
                          description: >-
                            The UID of the member's PersistentVolumeClaim, or of its pod with ephemeral
                            storage. The member never runs on another volume.
                          nullable: true
                          type: string
                      required:
                      - name
                      - stage
                      type: object
                    type: array
                  named:
                    description: The number of member names that have been used. No name is used twice.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  namespaceDeleted:
                    description: >-
                      Whether the cluster's namespace is being deleted. Its tenants can then be
                      deleted without reaching etcd.
                    type: boolean
                  origin:
                    description: A digest of the settings that the first member is bootstrapped from.
                    type: string
                  phase:
                    description: "The bootstrap phase: Seeding, Securing, Growing, then Running. It never goes back."
                    enum:
                    - Seeding
                    - Securing
                    - Growing
                    - Running
                    type: string
                  recoveries:
                    description: >-
                      The number of times that the cluster was rebuilt from one member. Each time it
                      may have lost its last writes.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  recoveryToken:
                    description: >-
                      The token to put in the annotation etcdetcetc.io/recover-from. It is valid for
                      one loss of quorum.
                    nullable: true
                    type: string
                  rotation:
                    description: >-
                      The value of the annotation etcdetcetc.io/rotate for which the current CAs were
                      generated.
                    nullable: true
                    type: string
                  sourceRevision:
                    description: The revision of the data that is being restored, once it has been measured.
                    format: int64
                    nullable: true
                    type: integer
                  target:
                    description: The size and the member settings that the operator is working toward.
                    properties:
                      replicas:
                        description: >-
                          The number of voting members. It takes a new value from the spec once the
                          current one is reached or overdue.
                        format: uint8
                        maximum: 255.0
                        minimum: 0.0
                        type: integer
                      revision:
                        description: A digest of the settings that each member should run with.
                        type: string
                      since:
                        description: When the change in progress began. It is absent while there is none.
                        format: date-time
                        nullable: true
                        type: string
                      unproven:
                        description: >-
                          True if no healthy member ran this revision when the cluster last had a quorum.
                          An unproven revision is not rolled out during an outage.
                        type: boolean
                    required:
                    - replicas
                    - revision
                    type: object
                  version:
                    description: >-
                      The oldest etcd version among the members when all voting members last
                      responded.
                    nullable: true
                    type: string
                required:
                - domain
                - named
                - origin
                - phase
                - target
                type: object
              members:
                description: The members, as etcd lists them.
                items:
                  description: One entry of etcd's member list.
                  properties:
                    endpoint:
                      description: The client URL that the member advertises.
                      type: string
                    healthy:
                      description: Whether the member responded to the last health check.
                      type: boolean
                    id:
                      description: The member's ID, in hex.
                      type: string
                    learner:
                      description: Whether the member is a learner, which does not vote yet.
                      type: boolean
                    name:
                      description: The member's name. It is empty until the member has started.
                      type: string
                  required:
                  - endpoint
                  - healthy
                  - id
                  - learner
                  - name
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              purge:
                description: The outcome of the annotation etcdetcetc.io/purge.
                nullable: true
                properties:
                  refusal:
                    description: Why nothing was deleted. It is absent if the keys were deleted.
                    nullable: true
                    type: string
                  token:
                    description: The annotation's value.
                    type: string
                required:
                - token
                type: object
              readyReplicas:
                description: The number of voting members of a managed cluster that respond.
                format: int32
                nullable: true
                type: integer
              replicas:
                description: The number of voting members of a managed cluster.
                format: int32
                nullable: true
                type: integer
              restoredFrom:
                description: The backup that spec.managed.bootstrap.backup has led to.
                nullable: true
                properties:
                  bytes:
                    description: The total size of the keys and values in bytes.
                    format: int64
                    type: integer
                  chain:
                    description: The name of the backup's folder.
                    type: string
                  cluster:
                    description: The EtcdCluster that was backed up.
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      namespace:
                        description: The object's namespace.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                  digest:
                    description: A digest of spec.managed.bootstrap.backup.
                    type: string
                  keys:
                    description: The number of keys.
                    format: int64
                    type: integer
                  lastRevision:
                    description: The highest revision in that cluster's backups. The new cluster starts above it.
                    format: int64
                    type: integer
                  revision:
                    description: The revision that is restored.
                    format: int64
                    type: integer
                  storeId:
                    description: The storeId of the etcd that was backed up.
                    type: string
                  time:
                    description: When the operator chose this backup.
                    format: date-time
                    type: string
                required:
                - bytes
                - chain
                - cluster
                - digest
                - keys
                - lastRevision
                - revision
                - storeId
                - time
                type: object
              selector:
                description: The label selector of a managed cluster's pods.
                nullable: true
                type: string
              storeId:
                description: >-
                  A random ID that the operator stores in etcd and pins at first contact. It
                  tells this etcd apart from any other.
                nullable: true
                type: string
              tenants:
                default: 0
                description: The number of tenants that are stored on this cluster.
                format: int64
                type: integer
              timeline:
                description: >-
                  The point that etcd's history has reached, and its last rollback, such as a
                  restore from a snapshot.
                nullable: true
                properties:
                  id:
                    description: >-
                      The ID of the current timeline. It changes whenever the operator detects a
                      rollback.
                    type: string
                  raftIndex:
                    description: A raft index that etcd has reached.
                    format: int64
                    type: integer
                  recoveries:
                    description: >-
                      The number of quorum recoveries of a managed cluster that have been reported as
                      a rollback.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  revision:
                    description: >-
                      A revision that etcd has reached. It is updated at most once per resync
                      interval.
                    format: int64
                    type: integer
                  rollback:
                    description: The most recent rollback.
                    nullable: true
                    properties:
                      evidence:
                        description: How the operator detected the rollback.
                        type: string
                      fromRevision:
                        description: The highest known revision before the rollback.
                        format: int64
                        type: integer
                      requested:
                        description: >-
                          Whether a person requested the rollback by recovering from a lost quorum, and
                          so accepted the loss of the last writes.
                        type: boolean
                      stage:
                        description: "The operator's progress: Noticed, then Marked once etcd stores the new timeline ID, then LockedOut once the accounts that the rollback brought back are revoked."
                        enum:
                        - Noticed
                        - Marked
                        - LockedOut
                        type: string
                      time:
                        description: When the operator detected the rollback.
                        format: date-time
                        type: string
                      toRevision:
                        description: The revision when the rollback was detected.
                        format: int64
                        type: integer
                    required:
                    - evidence
                    - fromRevision
                    - stage
                    - time
                    - toRevision
                    type: object
                required:
                - id
                - raftIndex
                - revision
                type: object
              version:
                description: The oldest etcd version among the members.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: EtcdCluster
        type: object
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.managed.replicas
        statusReplicasPath: .status.replicas
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdmembers.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdMember
    plural: etcdmembers
    shortNames:
    - etcdm
    singular: etcdmember
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.id
      name: ID
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One member of a managed EtcdCluster. The operator writes it. Delete it to have
          the member replaced.
        properties:
          spec:
            description: The settings that the member runs with. The operator writes them.
            properties:
              clusterName:
                description: The name of the member's EtcdCluster, in the same namespace.
                type: string
              template:
                description: >-
                  The cluster's settings as they were when a rolling update last reached this
                  member.
                properties:
                  authTokens:
                    description: The type of auth token that etcd issues.
                    enum:
                    - Simple
                    - JWT
                    type: string
                  ephemeralBytes:
                    description: The size limit of the emptyDir in bytes, with ephemeral storage.
                    format: int64
                    nullable: true
                    type: integer
                  image:
                    description: The image, with its tag.
                    type: string
                  options:
                    additionalProperties:
                      type: string
                    description: The etcd flags from the cluster's options, and the backend quota.
                    type: object
                  pod:
                    description: A copy of the cluster's spec.managed.pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  trust:
                    description: A digest of the CAs that the member trusts. etcd reads them only when it starts.
                    type: string
                  version:
                    description: The etcd version.
                    type: string
                required:
                - authTokens
                - image
                - options
                - pod
                - trust
                - version
                type: object
            required:
            - clusterName
            - template
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the member as last observed.
            nullable: true
            properties:
              conditions:
                description: The member's conditions. Ready is True while the member votes and responds.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              id:
                description: The member's ID in etcd, in hex.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              stage:
                description: The member's stage in its lifecycle, such as Learning or Voting.
                enum:
                - Seeding
                - Restoring
                - Restored
                - Joining
                - Learning
                - Promoting
                - Voting
                - Leaving
                - Removed
                - Fenced
                - Surviving
                - Forcing
                - Source
                - Settling
                - null
                nullable: true
                type: string
              version:
                description: The etcd version that the member last reported.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: EtcdMember
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenants.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenant
    plural: etcdtenants
    shortNames:
    - etcdt
    singular: etcdtenant
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.cluster.name
      name: Cluster
      type: string
    - jsonPath: .status.prefix
      name: Prefix
      type: string
    - jsonPath: .status.usage.keys
      name: Keys
      type: integer
    - jsonPath: .status.usage.bytes
      name: Bytes
      type: integer
    - jsonPath: .spec.credentialMode
      name: Mode
      priority: 1
      type: string
    - jsonPath: .status.access
      name: Access
      priority: 1
      type: string
    - jsonPath: .status.secretName
      name: Secret
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One key prefix of a shared etcd, with credentials that are limited to that
          prefix.
        properties:
          spec:
            description: Which etcd stores the tenant, and how its clients authenticate.
            properties:
              clusterRef:
                description: >-
                  The EtcdCluster to store the tenant on. Once status.cluster is set, this can
                  only be changed to match it.
                nullable: true
                properties:
                  name:
                    description: The EtcdCluster's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The EtcdCluster's namespace. The default is the tenant's.
                    maxLength: 63
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              clusterSelector:
                description: >-
                  Has the operator choose the cluster, in place of clusterRef. The choice is made
                  once.
                nullable: true
                properties:
                  matchExpressions:
                    description: Further requirements on its labels. All of them must hold.
                    items:
                      description: A requirement on one label.
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and Exists and DoesNotExist take none
                        rule: >-
                          (self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) &&
                          size(self.values) > 0)
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a cluster must have.
                    type: object
                  namespace:
                    description: The clusters' namespace. The default is the tenant's.
                    maxLength: 63
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                type: object
              credentialMode:
                default: Password
                description: "How clients authenticate: with a Password, or with a TLS client certificate. It cannot be changed."
                enum:
                - Password
                - TLS
                type: string
                x-kubernetes-validations:
                - message: "credentialMode is immutable; delete the tenant with deletionPolicy: Retain and create it again"
                  rule: self == oldSelf
              deletionPolicy:
                default: Retain
                description: "What happens to the tenant's keys when the tenant is deleted: Retain or Delete."
                enum:
                - Retain
                - Delete
                type: string
              outputMetadata:
                description: Labels and annotations to add to the tenant's Secret and ConfigMap.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      maxLength: 4000
                      pattern: ""
                      type: string
                    description: The annotations to add. Keys under etcdetcetc.io/ are reserved.
                    maxProperties: 50
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be names such as tier or example.com/tier
                      rule: >-
                        self.all(key, key.indexOf('/') <= 253 &&
                        key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    - message: keys under etcdetcetc.io/ are the operator's; choose another
                      rule: self.all(key, !key.startsWith('etcdetcetc.io/'))
                  labels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                      type: string
                    description: The labels to add. Keys under etcdetcetc.io/ are reserved.
                    maxProperties: 50
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be names such as tier or example.com/tier
                      rule: >-
                        self.all(key, key.indexOf('/') <= 253 &&
                        key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    - message: keys under etcdetcetc.io/ are the operator's; choose another
                      rule: self.all(key, !key.startsWith('etcdetcetc.io/'))
                type: object
              passwordSecretRef:
                description: >-
                  Takes the password from a Secret of yours, and applies it again when it
                  changes. By default the operator generates a password.
                nullable: true
                properties:
                  key:
                    default: password
                    description: The key of the Secret that holds the password.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                  name:
                    description: The name of a Secret in the tenant's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              secretName:
                description: >-
                  The name of the Secret that the operator writes the credentials to. The default
                  is the tenant's name followed by -etcd.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
            type: object
            x-kubernetes-validations:
            - message: give either clusterRef or clusterSelector
              rule: has(self.clusterRef) != has(self.clusterSelector)
            - message: "passwordSecretRef needs credentialMode: Password; remove one of the two"
              rule: "!has(self.passwordSecretRef) || self.credentialMode == 'Password'"
            - message: >-
                secretName is written by the operator; give passwordSecretRef a Secret of its
                own
              rule: "!has(self.passwordSecretRef) || !has(self.secretName) || self.passwordSecretRef.name != self.secretName"
          status:
            default:
              observedGeneration: -1
            description: Where the tenant is stored, and the credentials that it has been given.
            nullable: true
            properties:
              access:
                description: "How clients reach the tenant: Direct, or through a Gateway."
                enum:
                - Direct
                - Gateway
                - null
                nullable: true
                type: string
              certificateExpiry:
                description: When the published certificate expires.
                format: date-time
                nullable: true
                type: string
              cluster:
                description: The EtcdCluster that the tenant is currently stored on.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
              conditions:
                description: The tenant's conditions. Ready is True while the published credentials work.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              configMapName:
                description: The name of the ConfigMap with the endpoints and the prefix.
                nullable: true
                type: string
              gateway:
                description: The name of the EtcdGateway that serves the tenant, in its cluster's namespace.
                nullable: true
                type: string
              lastSeen:
                description: >-
                  The tenant's revisions in etcd as last observed. The operator compares them
                  with etcd to detect a rollback.
                nullable: true
                properties:
                  keyRevision:
                    description: >-
                      The highest mod revision among the tenant's keys when they were last measured
                      on that cluster.
                    format: int64
                    nullable: true
                    type: integer
                  movedFrom:
                    description: >-
                      The clusters that the tenant has migrated away from, which may still hold a
                      stale copy.
                    items:
                      description: The namespace and name of an object.
                      properties:
                        name:
                          description: The object's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          description: The object's namespace.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      - namespace
                      type: object
                    type: array
                  recordRevision:
                    description: >-
                      The mod revision of the operator's record of the tenant, or 0 if there was no
                      record yet.
                    format: int64
                    type: integer
                  storeId:
                    description: The storeId of the cluster that the tenant was observed on.
                    type: string
                  timeline:
                    description: The ID of that cluster's timeline at the time.
                    type: string
                required:
                - recordRevision
                - storeId
                - timeline
                type: object
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              prefix:
                description: >-
                  The tenant's key prefix. It never changes. Through a gateway, the tenant may
                  use any other key too.
                nullable: true
                type: string
              previousCertificateExpiry:
                description: "Set during a rotation: the earliest time at which the previous certificates stop working. Clients must load the new ones before then."
                format: date-time
                nullable: true
                type: string
              recoveryToken:
                description: >-
                  The token to put in the annotation etcdetcetc.io/recover-from. It is valid for
                  one outage.
                nullable: true
                type: string
              role:
                description: The tenant's role in etcd.
                maxLength: 317
                nullable: true
                type: string
              rotation:
                description: >-
                  The value of the annotation etcdetcetc.io/rotate for which the published
                  credentials were issued.
                nullable: true
                type: string
              secretName:
                description: The name of the Secret with the credentials.
                nullable: true
                type: string
              usage:
                description: The tenant's size when it was last measured.
                nullable: true
                properties:
                  bytes:
                    description: The total size of the keys and values in bytes, without history.
                    format: int64
                    type: integer
                  keys:
                    description: The number of keys.
                    format: int64
                    type: integer
                required:
                - bytes
                - keys
                type: object
              username:
                description: The etcd user of the published credentials.
                nullable: true
                type: string
              writesLost:
                description: >-
                  True once acknowledged writes are known to be lost, until a person accepts the
                  loss.
                type: boolean
            type: object
        required:
        - spec
        title: EtcdTenant
        type: object
        x-kubernetes-validations:
        - message: >-
            spec.clusterRef can only be changed to match status.cluster; move a tenant with
            an EtcdTenantMigration
          rule: "!has(oldSelf.status) || !has(oldSelf.status.cluster) || !has(self.spec.clusterRef) || (has(oldSelf.spec.clusterRef) && self.spec.clusterRef == oldSelf.spec.clusterRef) || (self.spec.clusterRef.name == oldSelf.status.cluster.name && (has(self.spec.clusterRef.__namespace__) ? self.spec.clusterRef.__namespace__ == oldSelf.status.cluster.__namespace__ : has(oldSelf.status.role) && oldSelf.status.role.startsWith(oldSelf.status.cluster.__namespace__ + '_')))"
    selectableFields:
    - jsonPath: .status.cluster.name
    - jsonPath: .status.cluster.namespace
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenantmigrations.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenantMigration
    plural: etcdtenantmigrations
    shortNames:
    - etcdtm
    singular: etcdtenantmigration
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.tenantRef.name
      name: Tenant
      type: string
    - jsonPath: .spec.target.name
      name: Target
      type: string
    - jsonPath: .status.keys
      name: Keys
      type: integer
    - jsonPath: .status.totalKeys
      name: Total
      type: integer
    - jsonPath: .status.lagRevisions
      name: Lag
      type: integer
    - jsonPath: .status.pauseMilliseconds
      name: Pause-ms
      priority: 1
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Moves a live tenant to another etcd without losing an acknowledged write.
        properties:
          spec:
            description: Which tenant to move, where to, and how to cut over.
            properties:
              cutover:
                default: Automatic
                description: >-
                  When to switch the tenant to the target. Automatic switches once the copy is
                  verified. Manual keeps the copy in sync until this is changed to Automatic.
                enum:
                - Automatic
                - Manual
                type: string
              deleteSourceAfter:
                description: >-
                  How long after completion to delete the tenant's stale keys from the source. By
                  default they are kept.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              maxPause:
                default: 5s
                description: >-
                  The longest time that the cutover may block writes. After that, writes resume
                  on the source and the cutover is retried.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              reconnectWindow:
                default: 1m
                description: >-
                  How long clients may keep watching the source after the cutover. With Preserve,
                  the target's revision starts ahead by as much as the source's other users write
                  in this time. A move between gateways does not need it.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              revisions:
                default: Preserve
                description: >-
                  Preserve raises the target's revision above the source's, so that clients can
                  resume their watches. Reset does not, and every client must then restart. A
                  gateway keeps revisions either way. It cannot be changed.
                enum:
                - Preserve
                - Reset
                type: string
                x-kubernetes-validations:
                - message: revisions is immutable; create another migration
                  rule: self == oldSelf
              source:
                description: >-
                  The EtcdCluster that the tenant is stored on before the move. It cannot be
                  changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: source is immutable; create another migration
                  rule: self == oldSelf
              target:
                description: >-
                  The EtcdCluster to move the tenant to. It may be the source, to change between
                  direct access and the gateway there. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: target is immutable; create another migration
                  rule: self == oldSelf
              tenantRef:
                description: The EtcdTenant to move. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: tenantRef is immutable; create another migration
                  rule: self == oldSelf
            required:
            - source
            - target
            - tenantRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The progress of the migration.
            nullable: true
            properties:
              bytes:
                default: 0
                description: >-
                  The total size of the keys and values in bytes, when they were last copied or
                  verified.
                format: int64
                type: integer
              completionTime:
                description: When the move was completed.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: >-
                  The migration's conditions. Synced is True once the copy has caught up and is
                  verified. Ready is True once the move is complete.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              keys:
                default: 0
                description: The number of keys that have been copied.
                format: int64
                type: integer
              lagRevisions:
                default: 0
                description: The number of revisions by which the copy is behind the source.
                format: int64
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              pauseMilliseconds:
                description: "How long the cutover blocked writes: from making the source read-only until the target's endpoints were published, or until the same gateway served it there. It is absent if the operator restarted in between."
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: "The phase: Pending, Copying, Syncing, CuttingOver, Completed or Failed. While it is Pending, nothing has been changed."
                enum:
                - Pending
                - Copying
                - Syncing
                - CuttingOver
                - Completed
                - Failed
                type: string
              resumeRevision:
                description: The source revision that the copy resumes from after a restart.
                format: int64
                nullable: true
                type: integer
              sourceKeysDeleted:
                description: True once the source's keys have been deleted, as deleteSourceAfter asks.
                type: boolean
              totalKeys:
                default: 0
                description: The number of keys that the tenant has.
                format: int64
                type: integer
              unfinished:
                description: >-
                  True while the migration has changes to finish or undo in either etcd. Neither
                  cluster can be deleted meanwhile.
                type: boolean
            type: object
        required:
        - spec
        title: EtcdTenantMigration
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdbackupstores.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdBackupStore
    plural: etcdbackupstores
    shortNames:
    - etcdbs
    singular: etcdbackupstore
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.url
      name: URL
      type: string
    - jsonPath: .status.encrypted
      name: Encrypted
      type: boolean
    - jsonPath: .spec.endpoint
      name: Endpoint
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          An S3 bucket or a folder that holds the backups of the clusters in its
          namespace.
        properties:
          spec:
            description: Where the backups are kept, and with which credentials and keys.
            properties:
              ambientCredentials:
                default: false
                description: >-
                  Uses the operator's own cloud identity. The operator has to run with
                  --allow-ambient-credentials.
                type: boolean
              credentialsSecretRef:
                description: >-
                  The Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It may also have
                  AWS_SESSION_TOKEN, and the server's CA as ca.crt.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              encryptionSecretRef:
                description: >-
                  The Secret whose key identity holds age keys, as age-keygen writes them. The
                  first encrypts, and any decrypts. By default backups are not encrypted.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              endpoint:
                description: >-
                  The URL of the S3 server. The default is AWS. It uses https unless http:// is
                  written out.
                maxLength: 1024
                minLength: 1
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    endpoint must not hold a login; put the keys in the Secret of
                    credentialsSecretRef
                  rule: "!self.contains('@')"
              region:
                default: us-east-1
                description: The bucket's region.
                maxLength: 63
                minLength: 1
                type: string
              url:
                description: Either s3://bucket/path, or file:///path under the operator's --backup-dir.
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: >-
                    url must be like s3://bucket/path or file:///path; the address of an S3 server
                    goes in endpoint
                  rule: self.matches('^ *(?i:s3://[^/@:]+(/|$)|file:///)')
            required:
            - url
            type: object
            x-kubernetes-validations:
            - message: "a bucket needs either credentialsSecretRef or ambientCredentials: true"
              rule: "!self.url.matches('^ *[sS]3:') || has(self.credentialsSecretRef) != self.ambientCredentials"
            - message: a folder takes no endpoint and no credentials; remove them, or give an s3:// url
              rule: "!self.url.matches('^ *(?i:file):') || !(has(self.credentialsSecretRef) || self.ambientCredentials || has(self.endpoint))"
          status:
            default:
              observedGeneration: -1
            description: Whether the store works.
            nullable: true
            properties:
              conditions:
                description: >-
                  The store's conditions. Ready is True once a write, a read, a list and a delete
                  have worked.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              encrypted:
                description: Whether new backups are encrypted.
                nullable: true
                type: boolean
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: EtcdBackupStore
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenantrestores.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenantRestore
    plural: etcdtenantrestores
    shortNames:
    - etcdtr
    singular: etcdtenantrestore
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.tenantRef.name
      name: Tenant
      type: string
    - jsonPath: .spec.dryRun
      name: Dry-Run
      type: boolean
    - jsonPath: .status.put
      name: Put
      type: integer
    - jsonPath: .status.deleted
      name: Deleted
      type: integer
    - jsonPath: .status.undoRevision
      name: Undo
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Puts a tenant's keys back as they were at a time or a revision, and leaves its
          neighbours alone.
        properties:
          spec:
            description: Which tenant to restore, and to which point.
            properties:
              dryRun:
                default: false
                description: Counts the differences, and writes nothing. Turn it off to run the restore.
                type: boolean
              from:
                description: >-
                  Takes the keys from this tenant of the same namespace, which may be deleted by
                  now. They get the prefix of tenantRef.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              keyPrefix:
                description: Restores only the keys that begin with this. It begins with the tenant's prefix.
                maxLength: 1024
                minLength: 1
                nullable: true
                type: string
              revision:
                description: The revision to go back to, as the tenant's clients saw it.
                format: int64
                minimum: 1.0
                nullable: true
                type: integer
              tenantRef:
                description: The EtcdTenant that is written to, in the same namespace.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              time:
                description: >-
                  The second to go back to, such as 2027-01-05T10:00:00Z. With neither time nor
                  revision, the latest keys are restored.
                maxLength: 64
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a time with a zone, such as 2027-01-05T10:00:00Z or
                    2027-01-05T11:00:00+01:00
                  rule: >-
                    self.matches('^ *[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt
                    ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]{1,9})?)?([Zz]|[-+][0-9]{2}(:?[0-9]{2})?)[[:space:]]*$')
            required:
            - tenantRef
            type: object
            x-kubernetes-validations:
            - message: give time or revision, not both
              rule: "!has(self.time) || !has(self.revision)"
            - message: >-
                the spec is immutable, except that dryRun can be turned off; create another
                restore
              rule: >-
                self.tenantRef == oldSelf.tenantRef && (oldSelf.dryRun || !self.dryRun) &&
                has(self.time) == has(oldSelf.time) && (!has(self.time) || self.time == oldSelf.time)
                && has(self.revision) == has(oldSelf.revision) && (!has(self.revision) ||
                self.revision == oldSelf.revision) && has(self.from) == has(oldSelf.from) &&
                (!has(self.from) || self.from == oldSelf.from) && has(self.keyPrefix) ==
                has(oldSelf.keyPrefix) && (!has(self.keyPrefix) || self.keyPrefix == oldSelf.keyPrefix)
          status:
            default:
              observedGeneration: -1
            description: The progress of the restore.
            nullable: true
            properties:
              completionTime:
                description: When the restore was completed.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: The restore's conditions. Ready is True once it is complete.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              deleted:
                description: The number of keys that are deleted.
                format: int64
                nullable: true
                type: integer
              dryRun:
                description: Whether this is the result of a dry run.
                type: boolean
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: "The phase: Pending, Restoring, Completed or Failed. The tenant is read-only while it is Restoring."
                enum:
                - Pending
                - Restoring
                - Completed
                - Failed
                type: string
              put:
                description: The number of keys that are created or overwritten.
                format: int64
                nullable: true
                type: integer
              skipped:
                description: >-
                  The number of keys that differ, and are left alone because they belong to a
                  living lease.
                format: int64
                nullable: true
                type: integer
              sourceCluster:
                description: The EtcdCluster whose backup is read.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
              sourceRevision:
                description: The revision that is restored.
                format: int64
                nullable: true
                type: integer
              startTime:
                description: >-
                  When the operator first saw the restore, or dryRun turned off. It fails if it
                  has not begun to write an hour later.
                format: date-time
                nullable: true
                type: string
              unchanged:
                description: The number of keys that are as in the backup already.
                format: int64
                nullable: true
                type: integer
              undoRevision:
                description: >-
                  The revision before the first write. A restore to it undoes this one. It is
                  absent if the tenant's cluster has no backup.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: EtcdTenantRestore
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdgateways.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdGateway
    plural: etcdgateways
    shortNames:
    - etcdgw
    singular: etcdgateway
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.readyReplicas
      name: Replicas
      type: integer
    - jsonPath: .status.tenants
      name: Tenants
      type: integer
    - jsonPath: .status.endpoint
      name: Endpoint
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A server in front of the etcds of its namespace that gives each tenant a whole
          key space, with limits of its own.
        properties:
          spec:
            description: How many replicas the gateway has, and how clients reach them.
            properties:
              externalEndpoints:
                description: >-
                  The URLs of the gateway from outside Kubernetes. They are added to its
                  certificate, and to tenants' ConfigMaps as externalEndpoints.
                items:
                  maxLength: 1024
                  minLength: 1
                  type: string
                maxItems: 32
                type: array
              pod:
                default: {}
                description: Settings for the gateway's pods.
                properties:
                  affinity:
                    description: >-
                      The pods' affinity. Unless podAntiAffinity is set, the pods prefer different
                      nodes and zones.
                    nullable: true
                    properties:
                      nodeAffinity:
                        description: Describes node affinity scheduling rules for the pod.
                        properties:
                          preferredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                              expressions specified by this field, but it may choose a node that violates one or
                              more of the expressions. The node that is most preferred is the one with the
                              greatest sum of weights, i.e. for each node that meets all of the scheduling
                              requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                              compute a sum by iterating through the elements of this field and adding "weight"
                              to the sum if the node matches the corresponding matchExpressions; the node(s)
                              with the highest sum are the most preferred.
                            items:
                              description: >-
                                An empty preferred scheduling term matches all objects with implicit weight 0
                                (i.e. it's a no-op). A null preferred scheduling term matches no objects (i.e. is
                                also a no-op).
                              properties:
                                preference:
                                  description: A node selector term, associated with the corresponding weight.
                                  properties:
                                    matchExpressions:
                                      description: A list of node selector requirements by node's labels.
                                      items:
                                        description: >-
                                          A node selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: The label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              Represents a key's relationship to a set of values. Valid operators are In,
                                              NotIn, Exists, DoesNotExist. Gt, and Lt.
                                            type: string
                                          values:
                                            description: >-
                                              An array of string values. If the operator is In or NotIn, the values array
                                              must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                              be empty. If the operator is Gt or Lt, the values array must have a single
                                              element, which will be interpreted as an integer. This array is replaced during a
                                              strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchFields:
                                      description: A list of node selector requirements by node's fields.
                                      items:
                                        description: >-
                                          A node selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: The label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              Represents a key's relationship to a set of values. Valid operators are In,
                                              NotIn, Exists, DoesNotExist. Gt, and Lt.
                                            type: string
                                          values:
                                            description: >-
                                              An array of string values. If the operator is In or NotIn, the values array
                                              must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                              be empty. If the operator is Gt or Lt, the values array must have a single
                                              element, which will be interpreted as an integer. This array is replaced during a
                                              strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                  type: object
                                weight:
                                  description: >-
                                    Weight associated with matching the corresponding nodeSelectorTerm, in the
                                    range 1-100.
                                  format: int32
                                  maximum: 2147483647.0
                                  minimum: -2147483648.0
                                  type: integer
                              required:
                              - preference
                              - weight
                              type: object
                            type: array
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              If the affinity requirements specified by this field are not met at scheduling
                              time, the pod will not be scheduled onto the node. If the affinity requirements
                              specified by this field cease to be met at some point during pod execution (e.g.
                              due to an update), the system may or may not try to eventually evict the pod from
                              its node.
                            properties:
                              nodeSelectorTerms:
                                description: Required. A list of node selector terms. The terms are ORed.
                                items:
                                  description: >-
                                    A null or empty node selector term matches no objects. The requirements of them
                                    are ANDed. The TopologySelectorTerm type implements a subset of the
                                    NodeSelectorTerm.
                                  properties:
                                    matchExpressions:
                                      description: A list of node selector requirements by node's labels.
                                      items:
                                        description: >-
                                          A node selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: The label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              Represents a key's relationship to a set of values. Valid operators are In,
                                              NotIn, Exists, DoesNotExist. Gt, and Lt.
                                            type: string
                                          values:
                                            description: >-
                                              An array of string values. If the operator is In or NotIn, the values array
                                              must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                              be empty. If the operator is Gt or Lt, the values array must have a single
                                              element, which will be interpreted as an integer. This array is replaced during a
                                              strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchFields:
                                      description: A list of node selector requirements by node's fields.
                                      items:
                                        description: >-
                                          A node selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: The label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              Represents a key's relationship to a set of values. Valid operators are In,
                                              NotIn, Exists, DoesNotExist. Gt, and Lt.
                                            type: string
                                          values:
                                            description: >-
                                              An array of string values. If the operator is In or NotIn, the values array
                                              must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                              be empty. If the operator is Gt or Lt, the values array must have a single
                                              element, which will be interpreted as an integer. This array is replaced during a
                                              strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                  type: object
                                type: array
                            required:
                            - nodeSelectorTerms
                            type: object
                        type: object
                      podAffinity:
                        description: >-
                          Describes pod affinity scheduling rules (e.g. co-locate this pod in the same
                          node, zone, etc. as some other pod(s)).
                        properties:
                          preferredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                              expressions specified by this field, but it may choose a node that violates one or
                              more of the expressions. The node that is most preferred is the one with the
                              greatest sum of weights, i.e. for each node that meets all of the scheduling
                              requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                              compute a sum by iterating through the elements of this field and adding "weight"
                              to the sum if the node has pods which matches the corresponding podAffinityTerm;
                              the node(s) with the highest sum are the most preferred.
                            items:
                              description: >-
                                The weights of all of the matched WeightedPodAffinityTerm fields are added
                                per-node to find the most preferred node(s)
                              properties:
                                podAffinityTerm:
                                  description: Required. A pod affinity term, associated with the corresponding weight.
                                  properties:
                                    labelSelector:
                                      description: >-
                                        A label query over a set of resources, in this case pods. If it's null, this
                                        PodAffinityTerm matches with no Pods.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    matchLabelKeys:
                                      description: >-
                                        MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                        select the group of existing pods which pods will be taken into consideration for
                                        the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                        labels will be ignored. The default value is empty. The same key is forbidden to
                                        exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                        set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    mismatchLabelKeys:
                                      description: >-
                                        MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key notin
                                        (value)` to select the group of existing pods which pods will be taken into
                                        consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                        incoming pod labels will be ignored. The default value is empty. The same key is
                                        forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                        cannot be set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    namespaceSelector:
                                      description: >-
                                        A label query over the set of namespaces that the term applies to. The term is
                                        applied to the union of the namespaces selected by this field and the ones listed
                                        in the namespaces field. null selector and null or empty namespaces list means
                                        "this pod's namespace". An empty selector ({}) matches all namespaces.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    namespaces:
                                      description: >-
                                        namespaces specifies a static list of namespace names that the term applies to.
                                        The term is applied to the union of the namespaces listed in this field and the
                                        ones selected by namespaceSelector. null or empty namespaces list and null
                                        namespaceSelector means "this pod's namespace".
                                      items:
                                        type: string
                                      type: array
                                    topologyKey:
                                      description: >-
                                        This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                        the pods matching the labelSelector in the specified namespaces, where
                                        co-located is defined as running on a node whose value of the label with key topologyKey
                                        matches that of any node on which any of the selected pods is running. Empty
                                        topologyKey is not allowed.
                                      type: string
                                  required:
                                  - topologyKey
                                  type: object
                                weight:
                                  description: >-
                                    weight associated with matching the corresponding podAffinityTerm, in the range
                                    1-100.
                                  format: int32
                                  maximum: 2147483647.0
                                  minimum: -2147483648.0
                                  type: integer
                              required:
                              - podAffinityTerm
                              - weight
                              type: object
                            type: array
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              If the affinity requirements specified by this field are not met at scheduling
                              time, the pod will not be scheduled onto the node. If the affinity requirements
                              specified by this field cease to be met at some point during pod execution (e.g.
                              due to a pod label update), the system may or may not try to eventually evict the
                              pod from its node. When there are multiple elements, the lists of nodes
                              corresponding to each podAffinityTerm are intersected, i.e. all terms must be satisfied.
                            items:
                              description: >-
                                Defines a set of pods (namely those matching the labelSelector relative to the
                                given namespace(s)) that this pod should be co-located (affinity) or not
                                co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                value of the label with key <topologyKey> matches that of any node on which a pod
                                of the set of pods is running
                              properties:
                                labelSelector:
                                  description: >-
                                    A label query over a set of resources, in this case pods. If it's null, this
                                    PodAffinityTerm matches with no Pods.
                                  properties:
                                    matchExpressions:
                                      description: >-
                                        matchExpressions is a list of label selector requirements. The requirements are
                                        ANDed.
                                      items:
                                        description: >-
                                          A label selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              operator represents a key's relationship to a set of values. Valid operators
                                              are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                          values:
                                            description: >-
                                              values is an array of string values. If the operator is In or NotIn, the values
                                              array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                              array must be empty. This array is replaced during a strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      description: >-
                                        matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                        matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                        "key", the operator is "In", and the values array contains only "value". The
                                        requirements are ANDed.
                                      type: object
                                  type: object
                                matchLabelKeys:
                                  description: >-
                                    MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                    into consideration. The keys are used to lookup values from the incoming pod
                                    labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                    select the group of existing pods which pods will be taken into consideration for
                                    the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                    labels will be ignored. The default value is empty. The same key is forbidden to
                                    exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                    set when labelSelector isn't set.
                                  items:
                                    type: string
                                  type: array
                                mismatchLabelKeys:
                                  description: >-
                                    MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                    into consideration. The keys are used to lookup values from the incoming pod
                                    labels, those key-value labels are merged with `labelSelector` as `key notin
                                    (value)` to select the group of existing pods which pods will be taken into
                                    consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                    incoming pod labels will be ignored. The default value is empty. The same key is
                                    forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                    cannot be set when labelSelector isn't set.
                                  items:
                                    type: string
                                  type: array
                                namespaceSelector:
                                  description: >-
                                    A label query over the set of namespaces that the term applies to. The term is
                                    applied to the union of the namespaces selected by this field and the ones listed
                                    in the namespaces field. null selector and null or empty namespaces list means
                                    "this pod's namespace". An empty selector ({}) matches all namespaces.
                                  properties:
                                    matchExpressions:
                                      description: >-
                                        matchExpressions is a list of label selector requirements. The requirements are
                                        ANDed.
                                      items:
                                        description: >-
                                          A label selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              operator represents a key's relationship to a set of values. Valid operators
                                              are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                          values:
                                            description: >-
                                              values is an array of string values. If the operator is In or NotIn, the values
                                              array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                              array must be empty. This array is replaced during a strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      description: >-
                                        matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                        matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                        "key", the operator is "In", and the values array contains only "value". The
                                        requirements are ANDed.
                                      type: object
                                  type: object
                                namespaces:
                                  description: >-
                                    namespaces specifies a static list of namespace names that the term applies to.
                                    The term is applied to the union of the namespaces listed in this field and the
                                    ones selected by namespaceSelector. null or empty namespaces list and null
                                    namespaceSelector means "this pod's namespace".
                                  items:
                                    type: string
                                  type: array
                                topologyKey:
                                  description: >-
                                    This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                    the pods matching the labelSelector in the specified namespaces, where
                                    co-located is defined as running on a node whose value of the label with key topologyKey
                                    matches that of any node on which any of the selected pods is running. Empty
                                    topologyKey is not allowed.
                                  type: string
                              required:
                              - topologyKey
                              type: object
                            type: array
                        type: object
                      podAntiAffinity:
                        description: >-
                          Describes pod anti-affinity scheduling rules (e.g. avoid putting this pod in
                          the same node, zone, etc. as some other pod(s)).
                        properties:
                          preferredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              The scheduler will prefer to schedule pods to nodes that satisfy the
                              anti-affinity expressions specified by this field, but it may choose a node that violates
                              one or more of the expressions. The node that is most preferred is the one with
                              the greatest sum of weights, i.e. for each node that meets all of the scheduling
                              requirements (resource request, requiredDuringScheduling anti-affinity expressions,
                              etc.), compute a sum by iterating through the elements of this field and adding
                              "weight" to the sum if the node has pods which matches the corresponding
                              podAffinityTerm; the node(s) with the highest sum are the most preferred.
                            items:
                              description: >-
                                The weights of all of the matched WeightedPodAffinityTerm fields are added
                                per-node to find the most preferred node(s)
                              properties:
                                podAffinityTerm:
                                  description: Required. A pod affinity term, associated with the corresponding weight.
                                  properties:
                                    labelSelector:
                                      description: >-
                                        A label query over a set of resources, in this case pods. If it's null, this
                                        PodAffinityTerm matches with no Pods.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    matchLabelKeys:
                                      description: >-
                                        MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                        select the group of existing pods which pods will be taken into consideration for
                                        the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                        labels will be ignored. The default value is empty. The same key is forbidden to
                                        exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                        set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    mismatchLabelKeys:
                                      description: >-
                                        MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                        into consideration. The keys are used to lookup values from the incoming pod
                                        labels, those key-value labels are merged with `labelSelector` as `key notin
                                        (value)` to select the group of existing pods which pods will be taken into
                                        consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                        incoming pod labels will be ignored. The default value is empty. The same key is
                                        forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                        cannot be set when labelSelector isn't set.
                                      items:
                                        type: string
                                      type: array
                                    namespaceSelector:
                                      description: >-
                                        A label query over the set of namespaces that the term applies to. The term is
                                        applied to the union of the namespaces selected by this field and the ones listed
                                        in the namespaces field. null selector and null or empty namespaces list means
                                        "this pod's namespace". An empty selector ({}) matches all namespaces.
                                      properties:
                                        matchExpressions:
                                          description: >-
                                            matchExpressions is a list of label selector requirements. The requirements are
                                            ANDed.
                                          items:
                                            description: >-
                                              A label selector requirement is a selector that contains values, a key, and an
                                              operator that relates the key and values.
                                            properties:
                                              key:
                                                description: key is the label key that the selector applies to.
                                                type: string
                                              operator:
                                                description: >-
                                                  operator represents a key's relationship to a set of values. Valid operators
                                                  are In, NotIn, Exists and DoesNotExist.
                                                type: string
                                              values:
                                                description: >-
                                                  values is an array of string values. If the operator is In or NotIn, the values
                                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                                  array must be empty. This array is replaced during a strategic merge patch.
                                                items:
                                                  type: string
                                                type: array
                                            required:
                                            - key
                                            - operator
                                            type: object
                                          type: array
                                        matchLabels:
                                          additionalProperties:
                                            type: string
                                          description: >-
                                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                            "key", the operator is "In", and the values array contains only "value". The
                                            requirements are ANDed.
                                          type: object
                                      type: object
                                    namespaces:
                                      description: >-
                                        namespaces specifies a static list of namespace names that the term applies to.
                                        The term is applied to the union of the namespaces listed in this field and the
                                        ones selected by namespaceSelector. null or empty namespaces list and null
                                        namespaceSelector means "this pod's namespace".
                                      items:
                                        type: string
                                      type: array
                                    topologyKey:
                                      description: >-
                                        This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                        the pods matching the labelSelector in the specified namespaces, where
                                        co-located is defined as running on a node whose value of the label with key topologyKey
                                        matches that of any node on which any of the selected pods is running. Empty
                                        topologyKey is not allowed.
                                      type: string
                                  required:
                                  - topologyKey
                                  type: object
                                weight:
                                  description: >-
                                    weight associated with matching the corresponding podAffinityTerm, in the range
                                    1-100.
                                  format: int32
                                  maximum: 2147483647.0
                                  minimum: -2147483648.0
                                  type: integer
                              required:
                              - podAffinityTerm
                              - weight
                              type: object
                            type: array
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: >-
                              If the anti-affinity requirements specified by this field are not met at
                              scheduling time, the pod will not be scheduled onto the node. If the anti-affinity
                              requirements specified by this field cease to be met at some point during pod
                              execution (e.g. due to a pod label update), the system may or may not try to eventually
                              evict the pod from its node. When there are multiple elements, the lists of nodes
                              corresponding to each podAffinityTerm are intersected, i.e. all terms must be
                              satisfied.
                            items:
                              description: >-
                                Defines a set of pods (namely those matching the labelSelector relative to the
                                given namespace(s)) that this pod should be co-located (affinity) or not
                                co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                value of the label with key <topologyKey> matches that of any node on which a pod
                                of the set of pods is running
                              properties:
                                labelSelector:
                                  description: >-
                                    A label query over a set of resources, in this case pods. If it's null, this
                                    PodAffinityTerm matches with no Pods.
                                  properties:
                                    matchExpressions:
                                      description: >-
                                        matchExpressions is a list of label selector requirements. The requirements are
                                        ANDed.
                                      items:
                                        description: >-
                                          A label selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              operator represents a key's relationship to a set of values. Valid operators
                                              are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                          values:
                                            description: >-
                                              values is an array of string values. If the operator is In or NotIn, the values
                                              array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                              array must be empty. This array is replaced during a strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      description: >-
                                        matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                        matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                        "key", the operator is "In", and the values array contains only "value". The
                                        requirements are ANDed.
                                      type: object
                                  type: object
                                matchLabelKeys:
                                  description: >-
                                    MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                    into consideration. The keys are used to lookup values from the incoming pod
                                    labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                    select the group of existing pods which pods will be taken into consideration for
                                    the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                    labels will be ignored. The default value is empty. The same key is forbidden to
                                    exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                    set when labelSelector isn't set.
                                  items:
                                    type: string
                                  type: array
                                mismatchLabelKeys:
                                  description: >-
                                    MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                    into consideration. The keys are used to lookup values from the incoming pod
                                    labels, those key-value labels are merged with `labelSelector` as `key notin
                                    (value)` to select the group of existing pods which pods will be taken into
                                    consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                    incoming pod labels will be ignored. The default value is empty. The same key is
                                    forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                    cannot be set when labelSelector isn't set.
                                  items:
                                    type: string
                                  type: array
                                namespaceSelector:
                                  description: >-
                                    A label query over the set of namespaces that the term applies to. The term is
                                    applied to the union of the namespaces selected by this field and the ones listed
                                    in the namespaces field. null selector and null or empty namespaces list means
                                    "this pod's namespace". An empty selector ({}) matches all namespaces.
                                  properties:
                                    matchExpressions:
                                      description: >-
                                        matchExpressions is a list of label selector requirements. The requirements are
                                        ANDed.
                                      items:
                                        description: >-
                                          A label selector requirement is a selector that contains values, a key, and an
                                          operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: >-
                                              operator represents a key's relationship to a set of values. Valid operators
                                              are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                          values:
                                            description: >-
                                              values is an array of string values. If the operator is In or NotIn, the values
                                              array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                              array must be empty. This array is replaced during a strategic merge patch.
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      description: >-
                                        matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                        matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                        "key", the operator is "In", and the values array contains only "value". The
                                        requirements are ANDed.
                                      type: object
                                  type: object
                                namespaces:
                                  description: >-
                                    namespaces specifies a static list of namespace names that the term applies to.
                                    The term is applied to the union of the namespaces listed in this field and the
                                    ones selected by namespaceSelector. null or empty namespaces list and null
                                    namespaceSelector means "this pod's namespace".
                                  items:
                                    type: string
                                  type: array
                                topologyKey:
                                  description: >-
                                    This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                    the pods matching the labelSelector in the specified namespaces, where
                                    co-located is defined as running on a node whose value of the label with key topologyKey
                                    matches that of any node on which any of the selected pods is running. Empty
                                    topologyKey is not allowed.
                                  type: string
                              required:
                              - topologyKey
                              type: object
                            type: array
                        type: object
                    type: object
                  annotations:
                    additionalProperties:
                      type: string
                    description: Additional annotations for the pods.
                    maxProperties: 100
                    type: object
                  imagePullSecrets:
                    description: The Secrets with the credentials for pulling the image.
                    items:
                      description: >-
                        LocalObjectReference contains enough information to let you locate the
                        referenced object inside the same namespace.
                      properties:
                        name:
                          description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 100
                    nullable: true
                    type: array
                  labels:
                    additionalProperties:
                      type: string
                    description: Additional labels for the pods.
                    maxProperties: 100
                    type: object
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: The labels that a node must have to run the pods.
                    maxProperties: 100
                    nullable: true
                    type: object
                  priorityClassName:
                    description: The name of the pods' PriorityClass.
                    nullable: true
                    type: string
                  resources:
                    description: >-
                      The container's resources. By default it requests 50m of CPU and 128Mi of
                      memory.
                    nullable: true
                    properties:
                      limits:
                        additionalProperties:
                          description: A resource quantity, such as 500m, 2 or 0.5.
                          maxItems: 0
                          maxProperties: 0
                          not:
                            enum:
                            - true
                            - false
                            - {}
                            - []
                          pattern: ^ *[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most resources that the container may use.
                        type: object
                      requests:
                        additionalProperties:
                          description: A resource quantity, such as 500m, 2 or 0.5.
                          maxItems: 0
                          maxProperties: 0
                          not:
                            enum:
                            - true
                            - false
                            - {}
                            - []
                          pattern: ^ *[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$
                          x-kubernetes-preserve-unknown-fields: true
                        description: "The resources that the container requests, such as cpu: 500m."
                        type: object
                    type: object
                  securityContext:
                    description: >-
                      The pods' security context. It replaces the default user and group, 65532. Set
                      it to {} to let admission assign them, as OpenShift requires.
                    nullable: true
                    properties:
                      appArmorProfile:
                        description: >-
                          appArmorProfile is the AppArmor options to use by the containers in this pod.
                          Note that this field cannot be set when spec.os.name is windows.
                        properties:
                          localhostProfile:
                            description: >-
                              localhostProfile indicates a profile loaded on the node that should be used.
                              The profile must be preconfigured on the node to work. Must match the loaded name
                              of the profile. Must be set if and only if type is "Localhost".
                            type: string
                          type:
                            description: |-
                              type indicates which kind of AppArmor profile will be applied. Valid options are:
                                Localhost - a profile pre-loaded on the node.
                                RuntimeDefault - the container runtime's default profile.
                                Unconfined - no AppArmor enforcement.
                            type: string
                        required:
                        - type
                        type: object
                      fsGroup:
                        description: |-
                          A special supplemental group that applies to all containers in a pod. Some volume types allow the Kubelet to change the ownership of that volume to be owned by the pod:

                          1. The owning GID will be the FSGroup 2. The setgid bit is set (new files created in the volume will be owned by FSGroup) 3. The permission bits are OR'd with rw-rw----

                          If unset, the Kubelet will not modify the ownership and permissions of any volume. Note that this field cannot be set when spec.os.name is windows.
                        format: int64
                        type: integer
                      fsGroupChangePolicy:
                        description: "fsGroupChangePolicy defines behavior of changing ownership and permission of the volume before being exposed inside Pod. This field will only apply to volume types which support fsGroup based ownership(and permissions). It will have no effect on ephemeral volume types such as: secret, configmaps and emptydir. Valid values are \"OnRootMismatch\" and \"Always\". If not specified, \"Always\" is used. Note that this field cannot be set when spec.os.name is windows."
                        type: string
                      runAsGroup:
                        description: >-
                          The GID to run the entrypoint of the container process. Uses runtime default if
                          unset. May also be set in SecurityContext.  If set in both SecurityContext and
                          PodSecurityContext, the value specified in SecurityContext takes precedence for
                          that container. Note that this field cannot be set when spec.os.name is windows.
                        format: int64
                        type: integer
                      runAsNonRoot:
                        description: >-
                          Indicates that the container must run as a non-root user. If true, the Kubelet
                          will validate the image at runtime to ensure that it does not run as UID 0 (root)
                          and fail to start the container if it does. If unset or false, no such
                          validation will be performed. May also be set in SecurityContext.  If set in both
                          SecurityContext and PodSecurityContext, the value specified in SecurityContext takes
                          precedence.
                        type: boolean
                      runAsUser:
                        description: >-
                          The UID to run the entrypoint of the container process. Defaults to user
                          specified in image metadata if unspecified. May also be set in SecurityContext.  If set
                          in both SecurityContext and PodSecurityContext, the value specified in
                          SecurityContext takes precedence for that container. Note that this field cannot be set
                          when spec.os.name is windows.
                        format: int64
                        type: integer
                      seLinuxChangePolicy:
                        description: |-
                          seLinuxChangePolicy defines how the container's SELinux label is applied to all volumes used by the Pod. It has no effect on nodes that do not support SELinux or to volumes does not support SELinux. Valid values are "MountOption" and "Recursive".

                          "Recursive" means relabeling of all files on all Pod volumes by the container runtime. This may be slow for large volumes, but allows mixing privileged and unprivileged Pods sharing the same volume on the same node.

                          "MountOption" mounts all eligible Pod volumes with `-o context` mount option. This requires all Pods that share the same volume to use the same SELinux label. It is not possible to share the same volume among privileged and unprivileged Pods. Eligible volumes are in-tree FibreChannel and iSCSI volumes, and all CSI volumes whose CSI driver announces SELinux support by setting spec.seLinuxMount: true in their CSIDriver instance. Other volumes are always re-labelled recursively. "MountOption" value is allowed only when SELinuxMount feature gate is enabled.

                          If not specified and SELinuxMount feature gate is enabled, "MountOption" is used. If not specified and SELinuxMount feature gate is disabled, "MountOption" is used for ReadWriteOncePod volumes and "Recursive" for all other volumes.

                          This field affects only Pods that have SELinux label set, either in PodSecurityContext or in SecurityContext of all containers.

                          All Pods that use the same volume should use the same seLinuxChangePolicy, otherwise some pods can get stuck in ContainerCreating state. Note that this field cannot be set when spec.os.name is windows.
                        type: string
                      seLinuxOptions:
                        description: >-
                          The SELinux context to be applied to all containers. If unspecified, the
                          container runtime will allocate a random SELinux context for each container.  May also
                          be set in SecurityContext.  If set in both SecurityContext and
                          PodSecurityContext, the value specified in SecurityContext takes precedence for that container.
                          Note that this field cannot be set when spec.os.name is windows.
                        properties:
                          level:
                            description: Level is SELinux level label that applies to the container.
                            type: string
                          role:
                            description: Role is a SELinux role label that applies to the container.
                            type: string
                          type:
                            description: Type is a SELinux type label that applies to the container.
                            type: string
                          user:
                            description: User is a SELinux user label that applies to the container.
                            type: string
                        type: object
                      seccompProfile:
                        description: >-
                          The seccomp options to use by the containers in this pod. Note that this field
                          cannot be set when spec.os.name is windows.
                        properties:
                          localhostProfile:
                            description: >-
                              localhostProfile indicates a profile defined in a file on the node should be
                              used. The profile must be preconfigured on the node to work. Must be a descending
                              path, relative to the kubelet's configured seccomp profile location. Must be set
                              if type is "Localhost". Must NOT be set for any other type.
                            type: string
                          type:
                            description: |-
                              type indicates which kind of seccomp profile will be applied. Valid options are:

                              Localhost - a profile defined in a file on the node should be used. RuntimeDefault - the container runtime default profile should be used. Unconfined - no profile should be applied.
                            type: string
                        required:
                        - type
                        type: object
                      supplementalGroups:
                        description: >-
                          A list of groups applied to the first process run in each container, in
                          addition to the container's primary GID and fsGroup (if specified).  If the
                          SupplementalGroupsPolicy feature is enabled, the supplementalGroupsPolicy field determines
                          whether these are in addition to or instead of any group memberships defined in the
                          container image. If unspecified, no additional groups are added, though group
                          memberships defined in the container image may still be used, depending on the
                          supplementalGroupsPolicy field. Note that this field cannot be set when spec.os.name
                          is windows.
                        items:
                          format: int64
                          type: integer
                        type: array
                      supplementalGroupsPolicy:
                        description: >-
                          Defines how supplemental groups of the first container processes are
                          calculated. Valid values are "Merge" and "Strict". If not specified, "Merge" is used.
                          (Alpha) Using the field requires the SupplementalGroupsPolicy feature gate to be
                          enabled and the container runtime must implement support for this feature. Note that
                          this field cannot be set when spec.os.name is windows.
                        type: string
                      sysctls:
                        description: >-
                          Sysctls hold a list of namespaced sysctls used for the pod. Pods with
                          unsupported sysctls (by the container runtime) might fail to launch. Note that this field
                          cannot be set when spec.os.name is windows.
                        items:
                          description: Sysctl defines a kernel parameter to be set
                          properties:
                            name:
                              description: Name of a property to set
                              type: string
                            value:
                              description: Value of a property to set
                              type: string
                          required:
                          - name
                          - value
                          type: object
                        type: array
                      windowsOptions:
                        description: >-
                          The Windows specific settings applied to all containers. If unspecified, the
                          options within a container's SecurityContext will be used. If set in both
                          SecurityContext and PodSecurityContext, the value specified in SecurityContext takes
                          precedence. Note that this field cannot be set when spec.os.name is linux.
                        properties:
                          gmsaCredentialSpec:
                            description: >-
                              GMSACredentialSpec is where the GMSA admission webhook
                              (https://github.com/kubernetes-sigs/windows-gmsa) inlines the contents of the GMSA credential spec named
                              by the GMSACredentialSpecName field.
                            type: string
                          gmsaCredentialSpecName:
                            description: GMSACredentialSpecName is the name of the GMSA credential spec to use.
                            type: string
                          hostProcess:
                            description: >-
                              HostProcess determines if a container should be run as a 'Host Process'
                              container. All of a Pod's containers must have the same effective HostProcess value (it
                              is not allowed to have a mix of HostProcess containers and non-HostProcess
                              containers). In addition, if HostProcess is true then HostNetwork must also be set to
                              true.
                            type: boolean
                          runAsUserName:
                            description: >-
                              The UserName in Windows to run the entrypoint of the container process.
                              Defaults to the user specified in image metadata if unspecified. May also be set in
                              PodSecurityContext. If set in both SecurityContext and PodSecurityContext, the value
                              specified in SecurityContext takes precedence.
                            type: string
                        type: object
                    type: object
                  tolerations:
                    description: The pods' tolerations.
                    items:
                      description: >-
                        The pod this Toleration is attached to tolerates any taint that matches the
                        triple <key,value,effect> using the matching operator <operator>.
                      properties:
                        effect:
                          description: >-
                            Effect indicates the taint effect to match. Empty means match all taint
                            effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                          type: string
                        key:
                          description: >-
                            Key is the taint key that the toleration applies to. Empty means match all
                            taint keys. If the key is empty, operator must be Exists; this combination means to
                            match all values and all keys.
                          type: string
                        operator:
                          description: >-
                            Operator represents a key's relationship to the value. Valid operators are
                            Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                            that a pod can tolerate all taints of a particular category.
                          type: string
                        tolerationSeconds:
                          description: >-
                            TolerationSeconds represents the period of time the toleration (which must be
                            of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                            default, it is not set, which means tolerate the taint forever (do not evict). Zero
                            and negative values will be treated as 0 (evict immediately) by the system.
                          format: int64
                          type: integer
                        value:
                          description: >-
                            Value is the taint value the toleration matches to. If the operator is Exists,
                            the value should be empty, otherwise just a regular string.
                          type: string
                      type: object
                    maxItems: 100
                    nullable: true
                    type: array
                  topologySpreadConstraints:
                    description: The pods' topology spread constraints.
                    items:
                      description: >-
                        TopologySpreadConstraint specifies how to spread matching pods among the given
                        topology.
                      properties:
                        labelSelector:
                          description: >-
                            LabelSelector is used to find matching pods. Pods that match this label
                            selector are counted to determine the number of pods in their corresponding topology
                            domain.
                          properties:
                            matchExpressions:
                              description: >-
                                matchExpressions is a list of label selector requirements. The requirements are
                                ANDed.
                              items:
                                description: >-
                                  A label selector requirement is a selector that contains values, a key, and an
                                  operator that relates the key and values.
                                properties:
                                  key:
                                    description: key is the label key that the selector applies to.
                                    type: string
                                  operator:
                                    description: >-
                                      operator represents a key's relationship to a set of values. Valid operators
                                      are In, NotIn, Exists and DoesNotExist.
                                    type: string
                                  values:
                                    description: >-
                                      values is an array of string values. If the operator is In or NotIn, the values
                                      array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                      array must be empty. This array is replaced during a strategic merge patch.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                            matchLabels:
                              additionalProperties:
                                type: string
                              description: >-
                                matchLabels is a map of {key,value} pairs. A single {key,value} in the
                                matchLabels map is equivalent to an element of matchExpressions, whose key field is
                                "key", the operator is "In", and the values array contains only "value". The
                                requirements are ANDed.
                              type: object
                          type: object
                        matchLabelKeys:
                          description: |-
                            MatchLabelKeys is a set of pod label keys to select the pods over which spreading will be calculated. The keys are used to lookup values from the incoming pod labels, those key-value labels are ANDed with labelSelector to select the group of existing pods over which spreading will be calculated for the incoming pod. The same key is forbidden to exist in both MatchLabelKeys and LabelSelector. MatchLabelKeys cannot be set when LabelSelector isn't set. Keys that don't exist in the incoming pod labels will be ignored. A null or empty list means only match against labelSelector.

                            This is a beta field and requires the MatchLabelKeysInPodTopologySpread feature gate to be enabled (enabled by default).
                          items:
                            type: string
                          type: array
                        maxSkew:
                          description: "MaxSkew describes the degree to which pods may be unevenly distributed. When `whenUnsatisfiable=DoNotSchedule`, it is the maximum permitted difference between the number of matching pods in the target topology and the global minimum. The global minimum is the minimum number of matching pods in an eligible domain or zero if the number of eligible domains is less than MinDomains. For example, in a 3-zone cluster, MaxSkew is set to 1, and pods with the same labelSelector spread as 2/2/1: In this case, the global minimum is 1. | zone1 | zone2 | zone3 | |  P P  |  P P  |   P   | - if MaxSkew is 1, incoming pod can only be scheduled to zone3 to become 2/2/2; scheduling it onto zone1(zone2) would make the ActualSkew(3-1) on zone1(zone2) violate MaxSkew(1). - if MaxSkew is 2, incoming pod can be scheduled onto any zone. When `whenUnsatisfiable=ScheduleAnyway`, it is used to give higher precedence to topologies that satisfy it. It's a required field. Default value is 1 and 0 is not allowed."
                          format: int32
                          maximum: 2147483647.0
                          minimum: -2147483648.0
                          type: integer
                        minDomains:
                          description: |-
                            MinDomains indicates a minimum number of eligible domains. When the number of eligible domains with matching topology keys is less than minDomains, Pod Topology Spread treats "global minimum" as 0, and then the calculation of Skew is performed. And when the number of eligible domains with matching topology keys equals or greater than minDomains, this value has no effect on scheduling. As a result, when the number of eligible domains is less than minDomains, scheduler won't schedule more than maxSkew Pods to those domains. If value is nil, the constraint behaves as if MinDomains is equal to 1. Valid values are integers greater than 0. When value is not nil, WhenUnsatisfiable must be DoNotSchedule.

                            For example, in a 3-zone cluster, MaxSkew is set to 2, MinDomains is set to 5 and pods with the same labelSelector spread as 2/2/2: | zone1 | zone2 | zone3 | |  P P  |  P P  |  P P  | The number of domains is less than 5(MinDomains), so "global minimum" is treated as 0. In this situation, new pod with the same labelSelector cannot be scheduled, because computed skew will be 3(3 - 0) if new Pod is scheduled to any of the three zones, it will violate MaxSkew.
                          format: int32
                          maximum: 2147483647.0
                          minimum: -2147483648.0
                          type: integer
                        nodeAffinityPolicy:
                          description: |-
                            NodeAffinityPolicy indicates how we will treat Pod's nodeAffinity/nodeSelector when calculating pod topology spread skew. Options are: - Honor: only nodes matching nodeAffinity/nodeSelector are included in the calculations. - Ignore: nodeAffinity/nodeSelector are ignored. All nodes are included in the calculations.

                            If this value is nil, the behavior is equivalent to the Honor policy.
                          type: string
                        nodeTaintsPolicy:
                          description: |-
                            NodeTaintsPolicy indicates how we will treat node taints when calculating pod topology spread skew. Options are: - Honor: nodes without taints, along with tainted nodes for which the incoming pod has a toleration, are included. - Ignore: node taints are ignored. All nodes are included.

                            If this value is nil, the behavior is equivalent to the Ignore policy.
                          type: string
                        topologyKey:
                          description: >-
                            TopologyKey is the key of node labels. Nodes that have a label with this key
                            and identical values are considered to be in the same topology. We consider each
                            <key, value> as a "bucket", and try to put balanced number of pods into each
                            bucket. We define a domain as a particular instance of a topology. Also, we define an
                            eligible domain as a domain whose nodes meet the requirements of
                            nodeAffinityPolicy and nodeTaintsPolicy. e.g. If TopologyKey is "kubernetes.io/hostname", each
                            Node is a domain of that topology. And, if TopologyKey is
                            "topology.kubernetes.io/zone", each zone is a domain of that topology. It's a required field.
                          type: string
                        whenUnsatisfiable:
                          description: |-
                            WhenUnsatisfiable indicates how to deal with a pod if it doesn't satisfy the spread constraint. - DoNotSchedule (default) tells the scheduler not to schedule it. - ScheduleAnyway tells the scheduler to schedule the pod in any location,
                              but giving higher precedence to topologies that would help reduce the
                              skew.
                            A constraint is considered "Unsatisfiable" for an incoming pod if and only if every possible node assignment for that pod would violate "MaxSkew" on some topology. For example, in a 3-zone cluster, MaxSkew is set to 1, and pods with the same labelSelector spread as 3/1/1: | zone1 | zone2 | zone3 | | P P P |   P   |   P   | If WhenUnsatisfiable is set to DoNotSchedule, incoming pod can only be scheduled to zone2(zone3) to become 3/2/1(3/1/2) as ActualSkew(2-1) on zone2(zone3) satisfies MaxSkew(1). In other words, the cluster can still be imbalanced, but scheduler won't make it *more* imbalanced. It's a required field.
                          type: string
                      required:
                      - maxSkew
                      - topologyKey
                      - whenUnsatisfiable
                      type: object
                    maxItems: 100
                    nullable: true
                    type: array
                type: object
              replicas:
                default: 2
                description: The number of replicas. Each uses about one core at most.
                format: int32
                maximum: 100.0
                minimum: 1.0
                type: integer
              serverSecretRef:
                description: >-
                  The Secret with the gateway's tls.crt, tls.key and ca.crt. By default the
                  operator issues and renews the certificate.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              service:
                default:
                  type: ClusterIP
                description: The Service that clients connect to.
                properties:
                  annotations:
                    additionalProperties:
                      maxLength: 4000
                      pattern: ""
                      type: string
                    description: Annotations for the Service, such as those of a load balancer.
                    maxProperties: 50
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be names such as tier or example.com/tier
                      rule: >-
                        self.all(key, key.indexOf('/') <= 253 &&
                        key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                    - message: keys under etcdetcetc.io/ are the operator's; choose another
                      rule: self.all(key, !key.startsWith('etcdetcetc.io/'))
                  type:
                    default: ClusterIP
                    description: ClusterIP, NodePort or LoadBalancer.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                type: object
            type: object
          status:
            default:
              observedGeneration: -1
            description: The gateway as last observed.
            nullable: true
            properties:
              conditions:
                description: >-
                  Ready is True while a replica serves. Degraded names a replica or an etcd that
                  is missing.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              endpoint:
                description: The URL that tenants' ConfigMaps have.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              readyReplicas:
                default: 0
                description: The number of pods that are ready, and answer the operator.
                format: int32
                type: integer
              replicas:
                default: 0
                description: The number of pods.
                format: int32
                type: integer
              selector:
                description: The label selector of the pods.
                nullable: true
                type: string
              tenants:
                default: 0
                description: The number of tenants that it serves.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: EtcdGateway
        type: object
        x-kubernetes-validations:
        - message: >-
            the name becomes that of a Service, so it has to start with a letter, and have
            no dot and at most 55 characters
          rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,54}$')
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdclusterdrains.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdClusterDrain
    plural: etcdclusterdrains
    shortNames:
    - etcddr
    singular: etcdclusterdrain
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
    - jsonPath: .status.total
      name: Total
      type: integer
    - jsonPath: .status.moved
      name: Moved
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.blocked
      name: Blocked
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Moves every tenant off an EtcdCluster, and keeps new ones from being placed
          there.
        properties:
          spec:
            description: Which cluster to empty, where to, and how fast.
            properties:
              clusterRef:
                description: The EtcdCluster to empty. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: clusterRef is immutable; create another drain
                  rule: self == oldSelf
              directTenants:
                default: Stage
                description: >-
                  What happens to direct tenants, whose clients have to restart. Stage copies
                  them and waits for a manual cutover. Move cuts over too. Skip leaves them.
                enum:
                - Stage
                - Move
                - Skip
                type: string
              parallelism:
                default: 4
                description: How many tenants are copied at once.
                format: int32
                maximum: 8.0
                minimum: 1.0
                type: integer
              targetSelector:
                description: >-
                  Which clusters of that namespace may get the tenants. By default it is any that
                  can take them.
                nullable: true
                properties:
                  matchExpressions:
                    description: Further requirements on its labels. All of them must hold.
                    items:
                      description: A requirement on one label.
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and Exists and DoesNotExist take none
                        rule: >-
                          (self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) &&
                          size(self.values) > 0)
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a cluster must have.
                    type: object
                type: object
            required:
            - clusterRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The progress of the drain.
            nullable: true
            properties:
              blocked:
                default: 0
                description: The number of tenants that cannot move now.
                format: int64
                type: integer
              blockedTenants:
                description: The first 50 of those, each with its reason.
                items:
                  description: A tenant that a drain cannot move.
                  properties:
                    message:
                      description: The cause and the fix.
                      type: string
                    reason:
                      description: The reason, as in a condition.
                      type: string
                    tenant:
                      description: The EtcdTenant.
                      properties:
                        name:
                          description: The object's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          description: The object's namespace.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      - namespace
                      type: object
                  required:
                  - message
                  - reason
                  - tenant
                  type: object
                type: array
              conditions:
                description: The drain's conditions. Ready is True while the cluster has no tenant.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              moved:
                default: 0
                description: The number of the drain's migrations that are complete.
                format: int64
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              staged:
                description: The names of the migrations that are in sync, and wait for a manual cutover.
                items:
                  type: string
                type: array
              total:
                default: 0
                description: The sum of moved, waiting and blocked.
                format: int64
                type: integer
              waiting:
                default: 0
                description: >-
                  The number of tenants that are being copied, or wait for their turn or for a
                  manual cutover.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: EtcdClusterDrain
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenantimports.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenantImport
    plural: etcdtenantimports
    shortNames:
    - etcdti
    singular: etcdtenantimport
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.tenantRef.name
      name: Tenant
      type: string
    - jsonPath: .status.keys
      name: Keys
      type: integer
    - jsonPath: .status.totalKeys
      name: Total
      type: integer
    - jsonPath: .status.lagRevisions
      name: Lag
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Copies a live etcd into an empty gateway tenant, with its leases and revisions.
          It never writes to that etcd.
        properties:
          spec:
            description: Which etcd to copy, into which tenant, and when to stop following it.
            properties:
              cutover:
                default: Manual
                description: >-
                  When to open the tenant. Manual follows the source until this is changed to
                  Automatic. Automatic opens it once the copy is verified and nothing writes to the
                  source.
                enum:
                - Automatic
                - Manual
                type: string
              source:
                description: The etcd to copy.
                properties:
                  endpoints:
                    description: Its client URLs.
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 32
                    minItems: 1
                    type: array
                  prefix:
                    default: ""
                    description: >-
                      Only the keys that begin with this are copied. They keep their names. By
                      default all keys are. It cannot be changed.
                    maxLength: 1024
                    type: string
                  secretRef:
                    description: >-
                      A Secret with the keys of an EtcdCluster's authSecretRef, for a user who may
                      read every key. Leave it out for an etcd with neither TLS nor auth.
                    nullable: true
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      namespace:
                        description: The object's namespace.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                required:
                - endpoints
                type: object
                x-kubernetes-validations:
                - message: source.prefix is immutable; create another import
                  rule: self.prefix == oldSelf.prefix
              tenantRef:
                description: >-
                  The EtcdTenant to fill. A gateway has to serve it, and it has to be empty. It
                  cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: tenantRef is immutable; create another import
                  rule: self == oldSelf
            required:
            - source
            - tenantRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The progress of the import.
            nullable: true
            properties:
              bytes:
                default: 0
                description: >-
                  The total size of the keys and values in bytes, when they were last copied or
                  verified.
                format: int64
                type: integer
              completionTime:
                description: When the tenant was opened.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: >-
                  The import's conditions. Synced is True while the tenant has every write of the
                  source. Ready is True once the tenant is open too.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              keys:
                default: 0
                description: The number of keys that have been copied.
                format: int64
                type: integer
              lagRevisions:
                default: 0
                description: The number of revisions by which the copy is behind the source.
                format: int64
                type: integer
              lateWrite:
                description: The first write to the source after the cutover. The tenant does not have it.
                nullable: true
                properties:
                  key:
                    description: The key, escaped and cut short.
                    type: string
                  revision:
                    description: The source's revision of the write.
                    format: int64
                    type: integer
                required:
                - key
                - revision
                type: object
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: "The phase: Pending, Copying, Syncing, CuttingOver, Completed or Failed. While it is Pending, nothing has been changed."
                enum:
                - Pending
                - Copying
                - Syncing
                - CuttingOver
                - Completed
                - Failed
                type: string
              resumeRevision:
                description: >-
                  The source revision that the copy resumes from after a restart. After the
                  cutover, the source has been searched for late writes up to it.
                format: int64
                nullable: true
                type: integer
              sourceRevision:
                description: The source's revision at the cutover. The tenant has every write up to it.
                format: int64
                nullable: true
                type: integer
              totalKeys:
                default: 0
                description: The number of keys that the source has.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: EtcdTenantImport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
