# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: streams.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: Stream
    listKind: StreamList
    plural: streams
    singular: stream
    shortNames:
    - lss
    categories:
    - lakestream
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Cluster
      type: string
      jsonPath: .spec.clusterRef.name
    - name: Topic
      type: string
      jsonPath: .status.topicName
      priority: 1
    - name: Partitions
      type: integer
      jsonPath: .status.partitions
    - name: Records
      type: integer
      jsonPath: .status.records.appended
    - name: Table
      type: string
      jsonPath: .status.materialization.table
    - name: State
      type: string
      jsonPath: .status.materialization.state
    - name: Lag
      type: integer
      jsonPath: .status.materialization.lagSeconds
    - name: Dead
      type: integer
      jsonPath: .status.materialization.deadLetters
    - name: Rescued
      type: integer
      jsonPath: .status.materialization.rescued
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
        description: A Kafka topic, which a MaterializationPolicy can also make a table.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a stream.
            properties:
              clusterRef:
                description: The cluster. Immutable.
                properties:
                  name:
                    description: The LakestreamCluster's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: 'The LakestreamCluster''s namespace. Default: this resource''s own.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              topicName:
                description: 'The Kafka topic, unique in the cluster. Default: `metadata.name`. Immutable.'
                maxLength: 249
                pattern: ^[a-zA-Z0-9._-]+$
                type: string
              partitions:
                description: 'May only grow. Default: 1, or what an adopted topic has.'
                maximum: 10000
                minimum: 1
                type: integer
              profile:
                description: 'Auto acknowledges small appends from the metadata store, and sends bulk
                  to the object store. LowLatency uses the metadata store for all small appends, and Standard
                  for none. Default: Auto.'
                enum:
                - Auto
                - Standard
                - LowLatency
                type: string
              retention:
                description: When old records go. A table that is behind holds them back.
                properties:
                  time:
                    description: 'How long records are kept, or `unlimited`. Default: 7d.'
                    maxLength: 64
                    pattern: ^((([0-9]{1,19}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}|unlimited)$
                    type: string
                  size:
                    description: How much of each partition is kept, or `unlimited` (the default).
                    minimum: 0
                    pattern: ^(([0-9]{1,19}(?:\.[0-9]{1,9})?)([KMGTPE]i|[kMGTPE])?|unlimited)$
                    x-kubernetes-int-or-string: true
                type: object
              config:
                description: 'Kafka topic configs: strings, numbers or booleans. Only the keys named here
                  are managed, and removing one restores its default.'
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              grants:
                description: Opens this stream to other namespaces.
                items:
                  description: Access to a stream for another namespace.
                  properties:
                    namespace:
                      description: The namespace whose StreamUsers may ask for access.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    operations:
                      description: The most that they may ask for.
                      items:
                        enum:
                        - Read
                        - Write
                        - Create
                        - Delete
                        - Describe
                        - Alter
                        type: string
                      maxItems: 6
                      minItems: 1
                      type: array
                  required:
                  - namespace
                  - operations
                  type: object
                type: array
              properties:
                description: Free-form values, for `${stream.property.<key>}` in table names.
                type: object
                additionalProperties:
                  type: string
              schema:
                description: How record values become columns.
                properties:
                  type:
                    description: 'REGISTRY (default): a value in Confluent framing is decoded by its id,
                      and a stream with no subject gives one binary column, `payload`. NONE: always `payload`.
                      JSON: plain JSON, columns inferred. AVRO, JSON_SCHEMA, PROTOBUF: given by `definition`.'
                    enum:
                    - REGISTRY
                    - NONE
                    - JSON
                    - AVRO
                    - JSON_SCHEMA
                    - PROTOBUF
                    type: string
                  definition:
                    description: The schema's text. It is registered under `<topic>-value`.
                    maxLength: 1048576
                    minLength: 1
                    type: string
                  framing:
                    description: Confluent (default), or None for bare values that are read with `definition`.
                    enum:
                    - Confluent
                    - None
                    type: string
                  retroactive:
                    description: 'Corrects a wrong `definition`: bare values that were appended under
                      earlier ones are read with this one too. Remove it with the next edit of the definition.
                      Default: false.'
                    type: boolean
                type: object
                x-kubernetes-validations:
                - fieldPath: .definition
                  message: AVRO, JSON_SCHEMA and PROTOBUF need a definition, and other types take none
                  rule: has(self.definition) == (has(self.type) && self.type in ['AVRO', 'JSON_SCHEMA',
                    'PROTOBUF'])
                - fieldPath: .framing
                  message: framing is for the types AVRO, JSON_SCHEMA and PROTOBUF
                  rule: '!has(self.framing) || (has(self.type) && self.type in [''AVRO'', ''JSON_SCHEMA'',
                    ''PROTOBUF''])'
              deletionPolicy:
                description: Retain (default) keeps the topic when this resource is deleted. Delete erases
                  its data, though never its table.
                enum:
                - Retain
                - Delete
                type: string
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: clusterRef cannot change; create another resource instead
              rule: self.clusterRef == oldSelf.clusterRef
            - fieldPath: .topicName
              message: topicName cannot change; create another resource instead
              rule: 'has(self.topicName) ? has(oldSelf.topicName) && self.topicName == oldSelf.topicName
                : !has(oldSelf.topicName)'
            - fieldPath: .partitions
              message: partitions may only grow
              rule: '!has(self.partitions) || !has(oldSelf.partitions) || self.partitions >= oldSelf.partitions'
          status:
            description: What the operator found of a stream.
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
              topicName:
                description: The Kafka topic.
                type: string
              topicId:
                description: Its Kafka topic id.
                type: string
              partitions:
                description: The partitions that it has.
                type: integer
              records:
                description: How far records have come.
                properties:
                  appended:
                    description: Offsets acknowledged to producers, summed over partitions.
                    type: integer
                  compacted:
                    description: Those in compacted objects.
                    type: integer
                  materialized:
                    description: Those in the main table.
                    type: integer
                type: object
              materialization:
                description: The stream's main table; absent when it has none.
                properties:
                  state:
                    description: PENDING, RUNNING, DEGRADED, SUSPENDED or PAUSED.
                    type: string
                  table:
                    description: '`<catalog>.<namespace>.<name>`.'
                    type: string
                  lagSeconds:
                    description: How long the table has lacked a record, beyond its `commit.interval`.
                    type: integer
                  deadLetters:
                    description: The records that could not become rows, less those that a redrive has
                      passed.
                    type: integer
                  rescued:
                    description: The values that went to the column `__rescued`. Floored times and empty
                      arrays or objects do not count.
                    type: integer
                  filtered:
                    description: The records that did not pass the policy's `transform.filter`.
                    type: integer
                  transformOffsets:
                    description: For each partition, the offset from which the present transform has applied.
                    items:
                      type: integer
                    type: array
                  lastCommitTime:
                    description: When the table last advanced.
                    type: string
                  message:
                    description: 'When stopped: the partition, the offset and the cause.'
                    type: string
                type: object
              additionalTables:
                description: 'The tables of its policies that have `additional: true`.'
                items:
                  description: The state of one of a stream's additional tables.
                  properties:
                    state:
                      description: PENDING, RUNNING, DEGRADED, SUSPENDED or PAUSED.
                      type: string
                    table:
                      description: '`<catalog>.<namespace>.<name>`.'
                      type: string
                    lagSeconds:
                      description: How long the table has lacked a record, beyond its `commit.interval`.
                      type: integer
                    deadLetters:
                      description: The records that could not become rows, less those that a redrive has
                        passed.
                      type: integer
                    rescued:
                      description: The values that went to the column `__rescued`. Floored times and empty
                        arrays or objects do not count.
                      type: integer
                    filtered:
                      description: The records that did not pass the policy's `transform.filter`.
                      type: integer
                    transformOffsets:
                      description: For each partition, the offset from which the present transform has
                        applied.
                      items:
                        type: integer
                      type: array
                    lastCommitTime:
                      description: When the table last advanced.
                      type: string
                    message:
                      description: 'When stopped: the partition, the offset and the cause.'
                      type: string
                    policy:
                      description: Its MaterializationPolicy.
                      type: string
                    materialized:
                      description: The offsets that it has come to, summed over partitions.
                      type: integer
                  type: object
                type: array
              mirror:
                description: The StreamMirror that fills the topic, which takes no writes until it is
                  promoted.
                type: string
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
