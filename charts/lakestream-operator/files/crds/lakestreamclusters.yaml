# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: lakestreamclusters.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: LakestreamCluster
    listKind: LakestreamClusterList
    plural: lakestreamclusters
    singular: lakestreamcluster
    shortNames:
    - lsc
    categories:
    - lakestream
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.broker.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Brokers
      type: integer
      jsonPath: .status.readyReplicas
    - name: Bootstrap
      type: string
      jsonPath: .status.bootstrapServers
    - name: Version
      type: string
      jsonPath: .status.version
      priority: 1
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: 'Diskless Kafka: brokers, compactors and GC over one bucket and one database.'
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a cluster.
            properties:
              embedded:
                description: 'The volume of an embedded cluster: one pod, used when no stores are given.'
                properties:
                  size:
                    description: 'The size of the volume. Default: 10Gi.'
                    minimum: 0
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)([KMGTPE]i|[kMGTPE])?)$
                    x-kubernetes-int-or-string: true
                  storageClassName:
                    description: 'The volume''s StorageClass. Default: the Kubernetes cluster''s.'
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                type: object
              objectStore:
                description: The bucket. Together with `metadataStore`, it gives each role its own pods.
                properties:
                  url:
                    description: 'The bucket and prefix: `s3://`, `gs://` or `az://`. It can be corrected
                      until the cluster holds data.'
                    maxLength: 1024
                    pattern: ^(s3|gs|az)://[^\s/@?#]+(/[^\s?#]*)?$
                    type: string
                  endpoint:
                    description: 'The store''s address. Default: the provider''s own.'
                    maxLength: 2048
                    pattern: ^https?://[^\s/@]+(/\S*)?$
                    type: string
                  externalEndpoint:
                    description: 'For `s3://`, the address that Iceberg REST tells its readers. Default:
                      `endpoint`.'
                    maxLength: 2048
                    pattern: ^https?://[^\s/@]+(/\S*)?$
                    type: string
                  region:
                    description: For `s3://`, the bucket's region.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  credentialsSecretRef:
                    description: 'A Secret whose keys become environment variables. Absent: the pod''s
                      identity.'
                    properties:
                      name:
                        description: The name of an object in this resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: &id002
                    - name
                    type: object
                required:
                - url
                type: object
                x-kubernetes-validations:
                - fieldPath: .externalEndpoint
                  message: externalEndpoint is only for an s3:// url
                  rule: '!has(self.externalEndpoint) || self.url.startsWith(''s3:'')'
                - fieldPath: .region
                  message: region is only for an s3:// url
                  rule: '!has(self.region) || self.url.startsWith(''s3:'')'
              metadataStore:
                description: The PostgreSQL database.
                properties:
                  urlSecretRef:
                    description: The Secret key that holds a `postgresql://` URL. A CloudNativePG Secret
                      fits as it is.
                    properties:
                      name:
                        description: The name of an object in this resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: The key that holds the value.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: &id001
                    - name
                    - key
                    type: object
                required:
                - urlSecretRef
                type: object
              takeOverFrom:
                description: The `namespace/name` of the LakestreamCluster that had these stores. This
                  one takes them once no pod of that one has run for 30 s, and then withdraws the users
                  and policies that it lacks.
                maxLength: 127
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?/[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              recover:
                description: Rebuilds an empty or outdated database from the bucket. It takes the token
                  that the Ready condition gives, which names one recovery and starts no later one.
                maxLength: 32
                pattern: ^[0-9a-f]{8}-[0-9]{1,9}(-skip-damage)?$
                type: string
              trustedCAs:
                description: Certificates to trust, beside the system's, for every outgoing TLS connection.
                items:
                  description: Certificate authorities that the pods trust.
                  properties:
                    secretKeyRef:
                      description: PEM certificates in a Secret.
                      properties:
                        name:
                          description: The name of an object in this resource's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        key:
                          description: The key that holds the value.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                      required: *id001
                      type: object
                    configMapKeyRef:
                      description: PEM certificates in a ConfigMap.
                      properties:
                        name:
                          description: The name of an object in this resource's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        key:
                          description: The key that holds the value.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                      required: *id001
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of secretKeyRef and configMapKeyRef
                    rule: has(self.secretKeyRef) != has(self.configMapKeyRef)
                maxItems: 64
                type: array
              image:
                description: 'The pods'' image. Default: the operator''s own, so pods follow its upgrades.'
                maxLength: 1024
                minLength: 1
                type: string
              broker:
                description: The brokers, which serve Kafka, the schema registry and Iceberg REST.
                properties:
                  replicas:
                    description: 'The number of brokers, also set through `/scale`. Default: 2. An embedded
                      cluster runs one pod, or none at 0.'
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    default: 2
                  flushInterval:
                    description: 'The longest a record for the object store waits for its upload to start.
                      Default: 200ms; at most 10s.'
                    maxLength: 64
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$
                    type: string
                  flushSize:
                    description: 'The buffered size that is written at once, without waiting. Default:
                      4Mi; at most 32Mi.'
                    minimum: 0
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)([KMGTPE]i|[kMGTPE])?)$
                    x-kubernetes-int-or-string: true
                  inlineRate:
                    description: 'The bytes a second that one broker may put through the metadata store,
                      for streams of the Auto and LowLatency profiles. The rest goes to the object store,
                      and with 0 all of it does. Default: 8Mi; at most 64Mi.'
                    minimum: 0
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)([KMGTPE]i|[kMGTPE])?)$
                    x-kubernetes-int-or-string: true
                  pod:
                    description: Settings of the broker pods, and of an embedded cluster's pod.
                    properties:
                      resources:
                        description: 'The container''s requests and limits. Default: modest requests.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      nodeSelector:
                        description: As in a Pod.
                        additionalProperties:
                          type: string
                        type: object
                      tolerations:
                        description: As in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a Pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      topologySpreadConstraints:
                        description: 'As in a Pod. Default: spread over zones.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      priorityClassName:
                        description: As in a Pod.
                        type: string
                      securityContext:
                        description: 'As in a Pod; it replaces the default whole. Default: user, group
                          and fsGroup 65532, with the runtime''s seccomp profile. On OpenShift, give `{}`.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      labels:
                        description: More labels for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      annotations:
                        description: More annotations for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      env:
                        description: More environment variables, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: More volumes, as in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: More mounts, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .flushInterval
                  message: flushInterval must be from 1ms to 10s
                  rule: '!has(self.flushInterval) || !self.flushInterval.contains(''d'') && duration(self.flushInterval)
                    >= duration(''1ms'') && duration(self.flushInterval) <= duration(''10s'')'
                - fieldPath: .flushSize
                  message: flushSize must be from 1 to 32Mi
                  rule: '!has(self.flushSize) || quantity(string(self.flushSize)).isGreaterThan(quantity(''0''))
                    && quantity(string(self.flushSize)).compareTo(quantity(''32Mi'')) <= 0'
                - fieldPath: .inlineRate
                  message: inlineRate must be at most 64Mi
                  rule: '!has(self.inlineRate) || quantity(string(self.inlineRate)).compareTo(quantity(''64Mi''))
                    <= 0'
                default:
                  replicas: 2
              compactor:
                description: The compactors, which write compacted objects and tables.
                properties:
                  replicas:
                    description: 'The number of compactors. Absent: 1, or what an autoscaler of their
                      Deployment sets.'
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  interval:
                    description: 'How often a partition gets a Parquet file, and the default `commit.interval`.
                      With over 32 active partitions, small ones may wait longer, up to 15m. Default:
                      30s.'
                    maxLength: 64
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$
                    type: string
                  pod:
                    description: Settings of the compactor pods.
                    properties:
                      resources:
                        description: 'The container''s requests and limits. Default: modest requests.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      nodeSelector:
                        description: As in a Pod.
                        additionalProperties:
                          type: string
                        type: object
                      tolerations:
                        description: As in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a Pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      topologySpreadConstraints:
                        description: 'As in a Pod. Default: spread over zones.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      priorityClassName:
                        description: As in a Pod.
                        type: string
                      securityContext:
                        description: 'As in a Pod; it replaces the default whole. Default: user, group
                          and fsGroup 65532, with the runtime''s seccomp profile. On OpenShift, give `{}`.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      labels:
                        description: More labels for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      annotations:
                        description: More annotations for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      env:
                        description: More environment variables, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: More volumes, as in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: More mounts, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .interval
                  message: interval must be more than zero
                  rule: '!has(self.interval) || self.interval.matches(''[1-9]'')'
              gc:
                description: The garbage collector, which deletes objects that nothing refers to.
                properties:
                  interval:
                    description: 'The time between passes. Default: 1m.'
                    maxLength: 64
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$
                    type: string
                  gracePeriod:
                    description: 'How long an unreferenced object is kept. Default: 1h.'
                    maxLength: 64
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$
                    type: string
                  paused:
                    description: Stops retention and the deletion of objects.
                    type: boolean
                  pod:
                    description: Settings of the GC pod.
                    properties:
                      resources:
                        description: 'The container''s requests and limits. Default: modest requests.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      nodeSelector:
                        description: As in a Pod.
                        additionalProperties:
                          type: string
                        type: object
                      tolerations:
                        description: As in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a Pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      topologySpreadConstraints:
                        description: 'As in a Pod. Default: spread over zones.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      priorityClassName:
                        description: As in a Pod.
                        type: string
                      securityContext:
                        description: 'As in a Pod; it replaces the default whole. Default: user, group
                          and fsGroup 65532, with the runtime''s seccomp profile. On OpenShift, give `{}`.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      labels:
                        description: More labels for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      annotations:
                        description: More annotations for the pods.
                        additionalProperties:
                          type: string
                        type: object
                      env:
                        description: More environment variables, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: More volumes, as in a Pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: More mounts, as in a container.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .interval
                  message: interval must be more than zero
                  rule: '!has(self.interval) || self.interval.matches(''[1-9]'')'
              serviceAccount:
                description: The pods' identity.
                properties:
                  name:
                    description: 'An existing ServiceAccount for the pods. Default: the operator creates
                      one.'
                    maxLength: 253
                    type: string
                  annotations:
                    description: 'For the ServiceAccount that the operator creates: IRSA or Workload Identity.
                      A change replaces the pods.'
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .annotations
                  message: a ServiceAccount given by name is used as it is; annotate it yourself, or omit
                    name
                  rule: '!has(self.name) || self.name == '''' || !has(self.annotations) || size(self.annotations)
                    == 0'
              imagePullSecrets:
                description: As in a Pod.
                items:
                  description: A reference to an object in the same namespace.
                  properties:
                    name:
                      description: The name of an object in this resource's namespace.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  required: *id002
                  type: object
                type: array
              kafka:
                description: Defaults for topics made through Kafka.
                properties:
                  autoCreateTopics:
                    description: 'Create a topic when a client first asks for it. Default: false.'
                    type: boolean
                  defaultPartitions:
                    description: 'The partitions of a topic created through Kafka without a count. Default:
                      1.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                type: object
              external:
                description: The listener on port 9094, for clients outside Kubernetes.
                properties:
                  advertisedAddress:
                    description: 'The one `host:port` behind which every broker answers. A NodePort needs
                      it. Default: a LoadBalancer''s own address, else `localhost:9094`, which makes `kubectl
                      port-forward` work.'
                    maxLength: 300
                    pattern: ^[^\s/]+:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])$
                    type: string
                  serviceType:
                    description: 'Default: ClusterIP. The others need TLS and authentication, or `allowInsecure`.'
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                  nodePort:
                    description: 'The port on every node, for NodePort and LoadBalancer. Default: Kubernetes
                      picks one.'
                    maximum: 65535
                    minimum: 1
                    type: integer
                  annotations:
                    description: Annotations for the Service.
                    additionalProperties:
                      type: string
                    type: object
                  allowInsecure:
                    description: Expose the cluster without TLS and authentication.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - fieldPath: .nodePort
                  message: nodePort needs serviceType NodePort or LoadBalancer
                  rule: '!has(self.nodePort) || has(self.serviceType) && self.serviceType != ''ClusterIP'''
              security:
                description: TLS and authentication. Both are off by default.
                properties:
                  tls:
                    description: TLS on ports 9092, 9094 and 8080.
                    properties:
                      secretName:
                        description: 'A Secret with `tls.crt`, `tls.key` and `ca.crt`; cert-manager''s
                          fits. Absent: the operator issues and renews the certificate.'
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    type: object
                  authentication:
                    description: 'Default: NONE. SCRAM-SHA-512 also turns on ACLs, for Kafka, `/registry`
                      and `/iceberg`.'
                    enum:
                    - NONE
                    - SCRAM-SHA-512
                    type: string
                type: object
              monitoring:
                description: Metrics collection.
                properties:
                  podMonitor:
                    description: Scraping by the Prometheus operator.
                    properties:
                      enabled:
                        description: Create a PodMonitor. Needs the Prometheus operator's CRDs.
                        type: boolean
                      labels:
                        description: Labels by which Prometheus selects it.
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                type: object
              schemaRegistry:
                description: 'An external schema registry. Absent: the built-in one.'
                properties:
                  url:
                    description: A Confluent-compatible registry.
                    maxLength: 2048
                    pattern: ^https?://[^\s/@]+(/\S*)?$
                    type: string
                  credentialsSecretRef:
                    description: A Secret with the keys `username` and `password`.
                    properties:
                      name:
                        description: The name of an object in this resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: *id002
                    type: object
                required:
                - url
                type: object
              allowedNamespaces:
                description: The other namespaces whose resources may refer to this cluster; `*` for all.
                items:
                  maxLength: 63
                  pattern: ^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$
                  type: string
                type: array
              defaultMaterialization:
                description: Stands in, whole, where a namespace has no baseline MaterializationPolicy.
                  It has a baseline's fields and rules, without `clusterRef`, `enabled` and `suspend`.
                properties:
                  catalogRef:
                    description: The TableCatalog, in the cluster's namespace, that holds the table.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  tableNaming:
                    description: 'How tables are named; for a baseline only. Default: `<namespace>.<topic>`.'
                    properties:
                      tableNamespacePrefix:
                        description: 'The table namespace, taken literally. Default: the stream''s namespace.'
                        maxLength: 1024
                        minLength: 1
                        type: string
                      tableNameTemplate:
                        description: The table's name. May use `${stream.namespace}`, `${stream.name}`,
                          `${stream.logicalName}` (the topic) and `${stream.property.<key>}`.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required:
                    - tableNameTemplate
                    type: object
                  topics:
                    description: The topics that get a table without a policy of their own; for a baseline
                      only.
                    properties:
                      include:
                        description: 'Only these topics get a table; `*` matches any run of characters.
                          Default: all. An internal topic, such as Kafka Connect''s, counts only for a
                          pattern that does not end in `*`.'
                        items:
                          maxLength: 249
                          pattern: ^[a-zA-Z0-9._*-]+$
                          type: string
                        maxItems: 256
                        type: array
                      exclude:
                        description: These topics get none, even if `include` matches them.
                        items:
                          maxLength: 249
                          pattern: ^[a-zA-Z0-9._*-]+$
                          type: string
                        maxItems: 256
                        type: array
                    type: object
                  defaultSchemaType:
                    description: 'How values are read in a topic that has no subject, and whose schema
                      no Stream gives; for a baseline only. Default: REGISTRY.'
                    enum:
                    - REGISTRY
                    - NONE
                    - JSON
                    type: string
                  columns:
                    description: The types of fields, in place of the inferred or declared ones. Changing
                      one retypes its column. A stream's entries are merged with the baseline's by name.
                    items:
                      description: The type of one field.
                      properties:
                        name:
                          description: The field. A dot names a struct's member, also within a list or
                            a map.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        type:
                          description: '`boolean`, `int`, `long`, `float`, `double`, `decimal(P,S)`, `string`,
                            `binary`, `date`, `time`, `timestamp`, `timestamptz`, `json` (kept as text),
                            `list<T>` or `map<string,T>`.'
                          maxLength: 1024
                          minLength: 1
                          type: string
                        unit:
                          description: 'For a date, time or timestamp that records give as a number: what
                            the number counts.'
                          enum:
                          - s
                          - ms
                          - us
                          - ns
                          type: string
                      required:
                      - name
                      - type
                      type: object
                    maxItems: 1000
                    type: array
                  transform:
                    description: Filters records, and computes, masks and drops their fields.
                    properties:
                      filter:
                        description: A SQL condition. Only a record for which it is true becomes a row.
                        type: string
                      columns:
                        description: Columns to add or to replace.
                        items:
                          description: A column that an expression gives.
                          properties:
                            name:
                              description: The column, or with dots a struct's member. It replaces a field
                                of that name.
                              maxLength: 1024
                              minLength: 1
                              type: string
                            expression:
                              description: A SQL expression over one record, as the entries before it
                                have left that.
                              type: string
                          required:
                          - name
                          - expression
                          type: object
                        maxItems: 256
                        type: array
                      drop:
                        description: Fields that reach no file of the table; a dot names a struct's member.
                          `__key` and `__headers` may be among them.
                        items:
                          maxLength: 1024
                          minLength: 1
                          type: string
                        maxItems: 256
                        type: array
                    type: object
                  zeroCopy:
                    description: 'The table is the stream''s own compacted files, in the built-in Iceberg
                      catalog. Default: false.'
                    type: boolean
                  primaryKey:
                    description: Value fields, or `__key`; a dot names a struct's member. For DEBEZIUM,
                      by default the record key's fields.
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                  baseSchemaVersion:
                    description: The version of the subject that a new table starts from.
                    minimum: 1
                    type: integer
                  adoptExisting:
                    description: 'Write into a table that this cluster did not create. Default: false.'
                    type: boolean
                  rebuildToken:
                    description: A new value refills the table from `startPosition`. A live table's `writeMode`
                      or `primaryKey` changes only together with it.
                    maxLength: 253
                    type: string
                  allowRowLoss:
                    description: The `rebuildToken` whose rebuild may drop rows that the log cannot refill.
                      Any other such rebuild is refused.
                    maxLength: 253
                    type: string
                  framework:
                    description: How records are written.
                    properties:
                      writeMode:
                        description: 'APPEND (default): a row for each record. UPSERT: the newest row
                          for each primary key. CDC: inserts, updates and deletes from change events.'
                        enum:
                        - APPEND
                        - UPSERT
                        - CDC
                        type: string
                      cdc:
                        description: How change events are read under CDC.
                        properties:
                          format:
                            description: 'DEBEZIUM (default): change envelopes. FLAT: the row itself carries
                              the operation.'
                            enum:
                            - DEBEZIUM
                            - FLAT
                            type: string
                          operationField:
                            description: 'The field that holds the operation. Default: `op`.'
                            maxLength: 1024
                            minLength: 1
                            type: string
                        type: object
                      paused:
                        description: Stops writing the table. The stream keeps what the table has not
                          yet taken.
                        type: boolean
                      startPosition:
                        description: 'Where a table that holds no offsets starts. Default: EARLIEST.'
                        enum:
                        - EARLIEST
                        - LATEST
                        - OFFSET
                        - TIMESTAMP
                        type: string
                      startOffset:
                        description: With OFFSET, the first offset of every partition.
                        minimum: 0
                        type: integer
                      startTimestamp:
                        description: With TIMESTAMP, the time of the first record.
                        format: date-time
                        type: string
                      errorHandling:
                        description: What happens to a record that does not fit the table. Replaces the
                          baseline's whole.
                        properties:
                          mode:
                            description: 'LOG (default for APPEND): the record goes to `<table>_dlt`.
                              SUSPEND (default for UPSERT and CDC): the table stops before it until policy
                              or schema changes. SKIP: counted and passed.'
                            enum:
                            - SUSPEND
                            - SKIP
                            - LOG
                            type: string
                          dlqTopic:
                            description: With LOG, a topic of the same namespace that also gets each bad
                              record, at least once.
                            maxLength: 249
                            pattern: ^[a-zA-Z0-9._-]+$
                            type: string
                        required:
                        - mode
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .dlqTopic
                          message: dlqTopic needs mode LOG
                          rule: '!has(self.dlqTopic) || self.mode == ''LOG'''
                      commit:
                        description: The pace, size and retries of a table's commits.
                        properties:
                          interval:
                            description: 'The least time between commits; a full one does not wait. Default:
                              the compactor''s `interval`.'
                            maxLength: 64
                            pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$
                            type: string
                          maxRetries:
                            description: 'How often a failed commit is tried again within one pass. Default:
                              3.'
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                          retryDelayMs:
                            description: 'The wait between those tries. Default: 1000.'
                            minimum: 0
                            type: integer
                          batchSize:
                            description: 'The most records in one commit. Default: 1000000.'
                            minimum: 1
                            type: integer
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .interval
                          message: interval must be more than zero
                          rule: '!has(self.interval) || self.interval.matches(''[1-9]'')'
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .startPosition
                      message: startPosition OFFSET needs startOffset
                      rule: '!has(self.startPosition) || self.startPosition != ''OFFSET'' || has(self.startOffset)'
                    - fieldPath: .startPosition
                      message: startPosition TIMESTAMP needs startTimestamp
                      rule: '!has(self.startPosition) || self.startPosition != ''TIMESTAMP'' || has(self.startTimestamp)'
                  evolution:
                    description: The schema changes that the table follows. A sink defaults to what it
                      can do.
                    properties:
                      addColumn:
                        description: 'Allow a new required field. Default on Iceberg: true.'
                        type: boolean
                      addNullableColumn:
                        description: 'Allow a new optional field. Default on Iceberg: true.'
                        type: boolean
                      widenType:
                        description: 'Allow a wider type, such as int to long. Default on Iceberg: true.'
                        type: boolean
                      nullabilityRelax:
                        description: 'Allow a required field to become optional. Default on Iceberg: true.'
                        type: boolean
                      dropColumn:
                        description: 'Drop the column of a removed field. Default: false.'
                        type: boolean
                      narrowType:
                        description: 'Allow a narrower type. Default: false; every built-in sink refuses
                          true.'
                        type: boolean
                      renameColumn:
                        description: 'Rename the column of a renamed field. Default: false.'
                        type: boolean
                      reorderColumns:
                        description: 'Order the columns as the newest schema does. Default: false.'
                        type: boolean
                      nullabilityTighten:
                        description: 'Allow an optional field to become required. Default: false; every
                          built-in sink refuses true.'
                        type: boolean
                      rescue:
                        description: 'Keep a value that does not fit its column in the column `__rescued`.
                          False makes its record a bad record. Default: true.'
                        type: boolean
                    type: object
                  table:
                    description: The table's layout and maintenance.
                    properties:
                      partitionBy:
                        description: 'The table''s partitioning. Default: none.'
                        items:
                          description: One field of a table's partitioning.
                          properties:
                            column:
                              description: A value field, or a column such as `__timestamp` or `__partition`.
                              maxLength: 1024
                              minLength: 1
                              type: string
                            transform:
                              description: How the partition value is derived from the column. With EXPRESSION,
                                `column` names a new column, which `parameter` computes.
                              enum:
                              - IDENTITY
                              - BUCKET
                              - TRUNCATE
                              - YEAR
                              - MONTH
                              - DAY
                              - HOUR
                              - EXPRESSION
                              type: string
                            parameter:
                              description: The number of buckets for BUCKET or the width for TRUNCATE,
                                as a string. For EXPRESSION, a SQL expression over one record.
                              maxLength: 1024
                              minLength: 1
                              type: string
                          required:
                          - column
                          - transform
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .parameter
                            message: BUCKET and TRUNCATE need a parameter that is a positive number, such
                              as "16"
                            rule: '!(self.transform in [''BUCKET'', ''TRUNCATE'']) || has(self.parameter)
                              && self.parameter.matches(''^[1-9][0-9]{0,8}$'')'
                        maxItems: 32
                        type: array
                      sortBy:
                        description: 'The order of rows within a file. Default: none.'
                        items:
                          description: One field of a table's sort order.
                          properties:
                            column:
                              description: The column to sort by.
                              maxLength: 1024
                              minLength: 1
                              type: string
                            direction:
                              description: 'Default: ASC.'
                              enum:
                              - ASC
                              - DESC
                              type: string
                            nullsFirst:
                              description: 'Default: false.'
                              type: boolean
                          required:
                          - column
                          type: object
                        maxItems: 32
                        type: array
                      retention:
                        description: How long snapshots and rows are kept.
                        properties:
                          snapshotRetentionMs:
                            description: 'How long a replaced snapshot is kept. Default: the table''s
                              own setting; else six hours for an Iceberg table that Lakestream created,
                              and the format''s default for any other.'
                            minimum: 0
                            type: integer
                          maxSnapshots:
                            description: 'The most snapshots kept, whatever their age. Default: no limit.'
                            minimum: 1
                            type: integer
                          rowRetentionMs:
                            description: 'How long rows are kept, by `__timestamp`. Default: forever.'
                            minimum: 1
                            type: integer
                        type: object
                      targetFileSizeBytes:
                        description: 'The size that data files are written and merged towards. Default:
                          268435456.'
                        minimum: 1
                        type: integer
                      compression:
                        description: 'The Parquet codec. Default: ZSTD.'
                        enum:
                        - ZSTD
                        - SNAPPY
                        - GZIP
                        - LZ4
                        - UNCOMPRESSED
                        type: string
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .primaryKey
                  message: writeMode UPSERT, and CDC in the FLAT format, need a primaryKey
                  rule: has(self.primaryKey) && size(self.primaryKey) > 0 || !has(self.framework) || !has(self.framework.writeMode)
                    || self.framework.writeMode == 'APPEND' || self.framework.writeMode == 'CDC' && !(has(self.framework.cdc)
                    && has(self.framework.cdc.format) && self.framework.cdc.format == 'FLAT')
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: 'objectStore and metadataStore go together: give both, or neither for an embedded
                cluster'
              rule: has(self.objectStore) == has(self.metadataStore)
            - fieldPath: .embedded
              message: embedded cannot be combined with objectStore and metadataStore
              rule: '!has(self.embedded) || !has(self.objectStore)'
            - message: a cluster cannot change between embedded and external stores; create another one
              rule: has(self.objectStore) == has(oldSelf.objectStore)
            - fieldPath: .takeOverFrom
              message: takeOverFrom needs objectStore and metadataStore; an embedded cluster adopts only
                the volume of its own name
              rule: '!has(self.takeOverFrom) || has(self.objectStore)'
            - fieldPath: .broker.replicas
              message: an embedded cluster is one pod; to scale, use objectStore and metadataStore
              rule: has(self.objectStore) || self.broker.replicas <= 2
            - fieldPath: .compactor.replicas
              message: an embedded cluster has one compactor; to scale, use objectStore and metadataStore
              rule: has(self.objectStore) || !has(self.compactor) || !has(self.compactor.replicas) ||
                self.compactor.replicas == 1
            - fieldPath: .compactor.pod
              message: 'an embedded cluster is one pod: compactor.pod takes only resources, env, volumes
                and volumeMounts; set the rest under broker.pod'
              rule: has(self.objectStore) || !has(self.compactor) || !has(self.compactor.pod) || (!has(self.compactor.pod.nodeSelector)
                || size(dyn(self.compactor.pod.nodeSelector)) == 0) && (!has(self.compactor.pod.tolerations)
                || size(dyn(self.compactor.pod.tolerations)) == 0) && (!has(self.compactor.pod.affinity)
                || size(dyn(self.compactor.pod.affinity)) == 0) && (!has(self.compactor.pod.topologySpreadConstraints)
                || size(dyn(self.compactor.pod.topologySpreadConstraints)) == 0) && (!has(self.compactor.pod.priorityClassName)
                || size(dyn(self.compactor.pod.priorityClassName)) == 0) && (!has(self.compactor.pod.securityContext)
                || size(dyn(self.compactor.pod.securityContext)) == 0) && (!has(self.compactor.pod.labels)
                || size(dyn(self.compactor.pod.labels)) == 0) && (!has(self.compactor.pod.annotations)
                || size(dyn(self.compactor.pod.annotations)) == 0)
            - fieldPath: .gc.pod
              message: 'an embedded cluster is one pod: gc.pod takes only resources, env, volumes and
                volumeMounts; set the rest under broker.pod'
              rule: has(self.objectStore) || !has(self.gc) || !has(self.gc.pod) || (!has(self.gc.pod.nodeSelector)
                || size(dyn(self.gc.pod.nodeSelector)) == 0) && (!has(self.gc.pod.tolerations) || size(dyn(self.gc.pod.tolerations))
                == 0) && (!has(self.gc.pod.affinity) || size(dyn(self.gc.pod.affinity)) == 0) && (!has(self.gc.pod.topologySpreadConstraints)
                || size(dyn(self.gc.pod.topologySpreadConstraints)) == 0) && (!has(self.gc.pod.priorityClassName)
                || size(dyn(self.gc.pod.priorityClassName)) == 0) && (!has(self.gc.pod.securityContext)
                || size(dyn(self.gc.pod.securityContext)) == 0) && (!has(self.gc.pod.labels) || size(dyn(self.gc.pod.labels))
                == 0) && (!has(self.gc.pod.annotations) || size(dyn(self.gc.pod.annotations)) == 0)
            - fieldPath: .external.serviceType
              message: NodePort and LoadBalancer need security.tls and security.authentication, or external.allowInsecure
              rule: '!has(self.external) || !has(self.external.serviceType) || self.external.serviceType
                == ''ClusterIP'' || has(self.external.allowInsecure) && self.external.allowInsecure ||
                has(self.security) && has(self.security.tls) && has(self.security.authentication) && self.security.authentication
                != ''NONE'''
            - fieldPath: .defaultMaterialization
              message: defaultMaterialization needs catalogRef
              rule: '!has(self.defaultMaterialization) || has(self.defaultMaterialization.catalogRef)'
            default:
              broker:
                replicas: 2
          status:
            description: What the operator found of a cluster.
            properties:
              observedGeneration:
                description: The generation that the operator last acted on; -1 until it has.
                type: integer
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus defines them.
                items:
                  description: One condition of a resource's status.
                  properties:
                    type:
                      description: Ready, Reconciling or Stalled.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, and what to do, for people.
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              bootstrapServers:
                description: The Kafka address inside Kubernetes.
                type: string
              externalAddress:
                description: The Kafka address that a NodePort or a LoadBalancer advertises.
                type: string
              schemaRegistryUrl:
                description: The schema registry's address.
                type: string
              icebergUrl:
                description: The Iceberg REST address of the built-in catalog.
                type: string
              version:
                description: The version that the brokers run.
                type: string
              holdsData:
                description: Whether a record was ever stored. From then on, `objectStore.url` cannot
                  change.
                type: boolean
              journal:
                description: The journal, from which a lost database is rebuilt.
                properties:
                  lastCutTime:
                    description: When the newest cut was taken. An idle cluster takes none.
                    type: string
                  lastCheckpointTime:
                    description: When the newest checkpoint was stored.
                    type: string
                  lagSeconds:
                    description: How long a change has been in the database alone. Absent while no broker
                      answers.
                    type: integer
                  message:
                    description: Says that the journal has not begun, or is behind.
                    type: string
                type: object
              replicas:
                description: The brokers that exist.
                type: integer
              readyReplicas:
                description: The brokers that are ready.
                type: integer
              selector:
                description: The label selector of the broker pods, for an HPA or KEDA.
                type: string
            type: object
            default:
              observedGeneration: -1
        type: object
        x-kubernetes-validations:
        - message: a cluster's name starts with a letter and has no dots and at most 40 characters, since
            Services are named after it
          rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,39}$')
        - fieldPath: .spec.objectStore.url
          message: 'url cannot change: the cluster''s data is there'
          rule: '!has(self.spec.objectStore) || !has(oldSelf.spec.objectStore) || self.spec.objectStore.url
            == oldSelf.spec.objectStore.url || !has(oldSelf.status) || (has(oldSelf.status.holdsData)
            ? !oldSelf.status.holdsData : !has(oldSelf.status.version))'
