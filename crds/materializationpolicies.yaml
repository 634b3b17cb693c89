# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: materializationpolicies.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: MaterializationPolicy
    listKind: MaterializationPolicyList
    plural: materializationpolicies
    singular: materializationpolicy
    shortNames:
    - lsmp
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
    - name: Stream
      type: string
      jsonPath: .spec.streamRef.name
    - name: Catalog
      type: string
      jsonPath: .spec.catalogRef
    - name: Mode
      type: string
      jsonPath: .spec.framework.writeMode
      priority: 1
    - name: Streams
      type: integer
      jsonPath: .status.streams.total
    - name: Running
      type: integer
      jsonPath: .status.streams.running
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
        description: Makes one Stream, or every topic of a namespace, a table in a TableCatalog.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a policy.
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
                    description: The table's name. May use `${stream.namespace}`, `${stream.name}`, `${stream.logicalName}`
                      (the topic) and `${stream.property.<key>}`.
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
                    description: 'Only these topics get a table; `*` matches any run of characters. Default:
                      all. An internal topic, such as Kafka Connect''s, counts only for a pattern that
                      does not end in `*`.'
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
                description: 'How values are read in a topic that has no subject, and whose schema no
                  Stream gives; for a baseline only. Default: REGISTRY.'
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
                      description: The field. A dot names a struct's member, also within a list or a map.
                      maxLength: 1024
                      minLength: 1
                      type: string
                    type:
                      description: '`boolean`, `int`, `long`, `float`, `double`, `decimal(P,S)`, `string`,
                        `binary`, `date`, `time`, `timestamp`, `timestamptz`, `json` (kept as text), `list<T>`
                        or `map<string,T>`.'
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
                          description: A SQL expression over one record, as the entries before it have
                            left that.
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
                description: Value fields, or `__key`; a dot names a struct's member. For DEBEZIUM, by
                  default the record key's fields.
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
                    description: 'APPEND (default): a row for each record. UPSERT: the newest row for
                      each primary key. CDC: inserts, updates and deletes from change events.'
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
                    description: Stops writing the table. The stream keeps what the table has not yet
                      taken.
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
                    description: What happens to a record that does not fit the table. Replaces the baseline's
                      whole.
                    properties:
                      mode:
                        description: 'LOG (default for APPEND): the record goes to `<table>_dlt`. SUSPEND
                          (default for UPSERT and CDC): the table stops before it until policy or schema
                          changes. SKIP: counted and passed.'
                        enum:
                        - SUSPEND
                        - SKIP
                        - LOG
                        type: string
                      dlqTopic:
                        description: With LOG, a topic of the same namespace that also gets each bad record,
                          at least once.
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
                description: The schema changes that the table follows. A sink defaults to what it can
                  do.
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
                    description: 'Allow a narrower type. Default: false; every built-in sink refuses true.'
                    type: boolean
                  renameColumn:
                    description: 'Rename the column of a renamed field. Default: false.'
                    type: boolean
                  reorderColumns:
                    description: 'Order the columns as the newest schema does. Default: false.'
                    type: boolean
                  nullabilityTighten:
                    description: 'Allow an optional field to become required. Default: false; every built-in
                      sink refuses true.'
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
                          description: The number of buckets for BUCKET or the width for TRUNCATE, as
                            a string. For EXPRESSION, a SQL expression over one record.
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
                        description: 'How long a replaced snapshot is kept. Default: the table''s own
                          setting; else six hours for an Iceberg table that Lakestream created, and the
                          format''s default for any other.'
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
                    description: 'The size that data files are written and merged towards. Default: 268435456.'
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
              streamRef:
                description: 'The Stream that this policy is for; its fields override the baseline''s.
                  Absent: this is the baseline for every topic of the namespace. It can be changed, but
                  neither added nor removed.'
                properties:
                  name:
                    description: The name of an object in this resource's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              enabled:
                description: False gives the stream no table, whatever the baseline says, until another
                  policy names the stream. Needs `streamRef`.
                type: boolean
              additional:
                description: Gives the stream one more table, beside its main one. Needs `streamRef` and
                  `tableIdentifier`.
                type: boolean
              tableIdentifier:
                description: The exact table. Needs `streamRef`.
                properties:
                  namespace:
                    description: The table namespace; for ClickHouse, the database.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  name:
                    description: The table's name.
                    maxLength: 1024
                    minLength: 1
                    type: string
                required:
                - namespace
                - name
                type: object
              connectionOverrides:
                description: Replaces connection keys that the catalog lists in `allowedOverrides`. Needs
                  `streamRef`.
                additionalProperties:
                  type: string
                type: object
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .primaryKey
              message: writeMode UPSERT, and CDC in the FLAT format, need a primaryKey
              rule: has(self.primaryKey) && size(self.primaryKey) > 0 || !has(self.framework) || !has(self.framework.writeMode)
                || self.framework.writeMode == 'APPEND' || self.framework.writeMode == 'CDC' && !(has(self.framework.cdc)
                && has(self.framework.cdc.format) && self.framework.cdc.format == 'FLAT')
            - fieldPath: .clusterRef
              message: clusterRef cannot change; create another resource instead
              rule: self.clusterRef == oldSelf.clusterRef
            - fieldPath: .streamRef
              message: streamRef cannot be added or removed; create another resource instead
              rule: has(self.streamRef) == has(oldSelf.streamRef)
            - fieldPath: .tableIdentifier
              message: 'tableIdentifier needs streamRef: it cannot be part of a namespace''s baseline'
              rule: has(self.streamRef) || !has(self.tableIdentifier)
            - fieldPath: .connectionOverrides
              message: 'connectionOverrides needs streamRef: it cannot be part of a namespace''s baseline'
              rule: has(self.streamRef) || !has(self.connectionOverrides)
            - fieldPath: .additional
              message: an additional table needs streamRef and tableIdentifier
              rule: '!has(self.additional) || !self.additional || has(self.tableIdentifier)'
            - fieldPath: .enabled
              message: 'enabled: false needs streamRef; to withdraw a baseline, delete it'
              rule: has(self.streamRef) || !has(self.enabled) || self.enabled
            - fieldPath: .tableNaming
              message: tableNaming is for a namespace's baseline; with streamRef, use tableIdentifier
              rule: '!has(self.streamRef) || !has(self.tableNaming)'
            - fieldPath: .topics
              message: topics is for a namespace's baseline; with streamRef, use enabled
              rule: '!has(self.streamRef) || !has(self.topics)'
            - fieldPath: .defaultSchemaType
              message: defaultSchemaType is for a namespace's baseline; with streamRef, use the Stream's
                schema.type
              rule: '!has(self.streamRef) || !has(self.defaultSchemaType)'
            - fieldPath: .catalogRef
              message: a namespace's baseline needs catalogRef
              rule: has(self.streamRef) || has(self.catalogRef)
          status:
            description: What the operator found of a policy.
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
              streams:
                description: The streams that this policy applies to.
                properties:
                  total:
                    description: The streams that have a table under this policy.
                    type: integer
                  running:
                    description: Those whose table is RUNNING.
                    type: integer
                type: object
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
