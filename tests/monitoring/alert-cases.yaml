# For `promtool test rules`, beside the rules.yaml that test_rules.py takes from the alerts.
# In each case `bad` is ill, and `good` has a harmless likeness of it and must stay silent.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="bad", role="broker"}'
        values: 1x10 stale
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="good", role="broker"}'
        values: 1x120
    alert_rule_test:
      - {alertname: LakestreamBrokersDown, eval_time: 12m}
      - alertname: LakestreamBrokersDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad has no broker.
              runbook_url: docs/monitoring.md#lakestreambrokersdown
  - interval: 1m
    input_series:
      - series: 'lakestream_kafka_produce_errors_total{namespace="data", app_kubernetes_io_instance="bad", error="KAFKA_STORAGE_ERROR"}'
        values: 0+5x30
      - series: 'lakestream_kafka_produce_errors_total{namespace="data", app_kubernetes_io_instance="good", error="KAFKA_STORAGE_ERROR"}'
        values: 0 5x30
      - series: 'lakestream_kafka_produce_errors_total{namespace="data", app_kubernetes_io_instance="good", error="MESSAGE_TOO_LARGE"}'
        values: 0+5x30
    alert_rule_test:
      - {alertname: LakestreamAppendsFailing, eval_time: 4m}
      - alertname: LakestreamAppendsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad cannot store what producers send.
              runbook_url: docs/monitoring.md#lakestreamappendsfailing
  - interval: 1m
    input_series:
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="bad", api="Produce", le="2.5"}'
        values: 0+90x30
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="good", api="Produce", le="2.5"}'
        values: 0+100x30
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="bad", api="Produce", le="10.0"}'
        values: 0+100x30
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="good", api="Produce", le="10.0"}'
        values: 0+100x30
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="bad", api="Produce", le="+Inf"}'
        values: 0+100x30
      - series: 'lakestream_kafka_request_duration_seconds_bucket{namespace="data", app_kubernetes_io_instance="good", api="Produce", le="+Inf"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: LakestreamProduceSlow, eval_time: 9m}
      - alertname: LakestreamProduceSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad takes over 2.5 s to acknowledge some writes.
              runbook_url: docs/monitoring.md#lakestreamproduceslow
  - interval: 1m
    input_series:
      - series: 'lakestream_group_lag_records{namespace="data", app_kubernetes_io_instance="bad", owner="shop", group="billing"}'
        values: 0+5000x60
      - series: 'lakestream_group_lag_records{namespace="data", app_kubernetes_io_instance="good", owner="shop", group="billing"}'
        values: 900000-5000x60
    alert_rule_test:
      - {alertname: LakestreamGroupFallingBehind, eval_time: 30m}
      - alertname: LakestreamGroupFallingBehind
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, owner: shop, group: billing}
            exp_annotations:
              summary: Group billing of data/bad keeps falling behind.
              runbook_url: docs/monitoring.md#lakestreamgroupfallingbehind
  - interval: 1m
    input_series:
      - series: 'lakestream_tls_reloads_total{namespace="data", app_kubernetes_io_instance="bad", outcome="failed"}'
        values: 1x30
      - series: 'lakestream_tls_reloads_total{namespace="data", app_kubernetes_io_instance="good", outcome="failed"}'
        values: 1x30
      - series: 'lakestream_tls_reloads_total{namespace="data", app_kubernetes_io_instance="good", outcome="loaded"}'
        values: _ 1x30
    alert_rule_test:
      - {alertname: LakestreamCertificateNotLoaded, eval_time: 9m}
      - alertname: LakestreamCertificateNotLoaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad could not load its new certificate.
              runbook_url: docs/monitoring.md#lakestreamcertificatenotloaded
  - interval: 1m
    input_series:
      - series: 'lakestream_metadata_failures_total{namespace="data", app_kubernetes_io_instance="bad", kind="commit"}'
        values: 0+10x30
      - series: 'lakestream_metadata_failures_total{namespace="data", app_kubernetes_io_instance="good", kind="commit"}'
        values: 0+1x30
      - series: 'lakestream_metadata_transaction_duration_seconds_count{namespace="data", app_kubernetes_io_instance="bad", kind="commit"}'
        values: 0+100x30
      - series: 'lakestream_metadata_transaction_duration_seconds_count{namespace="data", app_kubernetes_io_instance="good", kind="commit"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: LakestreamMetadataStoreFailing, eval_time: 4m}
      - alertname: LakestreamMetadataStoreFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: Over 5% of the database transactions of data/bad fail.
              runbook_url: docs/monitoring.md#lakestreammetadatastorefailing
  - interval: 1m
    input_series:
      - series: 'lakestream_object_store_failures_total{namespace="data", app_kubernetes_io_instance="bad", call="put"}'
        values: 0+10x30
      - series: 'lakestream_object_store_failures_total{namespace="data", app_kubernetes_io_instance="good", call="put"}'
        values: 0+1x30
      - series: 'lakestream_object_store_call_duration_seconds_count{namespace="data", app_kubernetes_io_instance="bad", call="put"}'
        values: 0+100x30
      - series: 'lakestream_object_store_call_duration_seconds_count{namespace="data", app_kubernetes_io_instance="good", call="put"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: LakestreamObjectStoreFailing, eval_time: 4m}
      - alertname: LakestreamObjectStoreFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: Over 5% of the object store calls of data/bad fail.
              runbook_url: docs/monitoring.md#lakestreamobjectstorefailing
  - interval: 1m
    input_series:
      - series: 'lakestream_damaged_reads_total{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0x5 1x10
      - series: 'lakestream_damaged_reads_total{namespace="data", app_kubernetes_io_instance="good"}'
        values: 0x15
    alert_rule_test:
      - {alertname: LakestreamObjectDamaged, eval_time: 5m}
      - alertname: LakestreamObjectDamaged
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad has a missing or corrupt object.
              runbook_url: docs/monitoring.md#lakestreamobjectdamaged
  - interval: 1m
    input_series:
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="bad", role="broker"}'
        values: 1x120
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="good", role="broker"}'
        values: 1x120
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="good", role="compactor"}'
        values: 1x120
    alert_rule_test:
      - {alertname: LakestreamCompactorsDown, eval_time: 9m}
      - alertname: LakestreamCompactorsDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad has no compactor.
              runbook_url: docs/monitoring.md#lakestreamcompactorsdown
  - interval: 1m
    input_series:
      - series: 'lakestream_compaction_lag_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0+60x30
      - series: 'lakestream_compaction_lag_seconds{namespace="data", app_kubernetes_io_instance="good"}'
        values: 30x30
    alert_rule_test:
      - {alertname: LakestreamCompactionBehind, eval_time: 25m}
      - alertname: LakestreamCompactionBehind
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad has records that have waited over 15 minutes for compaction.
              runbook_url: docs/monitoring.md#lakestreamcompactionbehind
  - interval: 1m
    input_series:
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="bad", role="broker"}'
        values: 1x120
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="good", role="broker"}'
        values: 1x120
      - series: 'lakestream_gc_last_pass_timestamp_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0x120
      - series: 'lakestream_gc_last_pass_timestamp_seconds{namespace="data", app_kubernetes_io_instance="good"}'
        values: 0+60x120
    alert_rule_test:
      - {alertname: LakestreamGcStopped, eval_time: 89m}
      - alertname: LakestreamGcStopped
        eval_time: 91m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: GC of data/bad is not finishing its passes.
              runbook_url: docs/monitoring.md#lakestreamgcstopped
  - interval: 1m
    input_series:
      - series: 'lakestream_journal_lag_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0+60x30
      - series: 'lakestream_journal_lag_seconds{namespace="data", app_kubernetes_io_instance="good"}'
        values: 1 45 45 1x30
    alert_rule_test:
      - {alertname: LakestreamJournalBehind, eval_time: 5m}
      - alertname: LakestreamJournalBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad has changes that are in its database alone.
              runbook_url: docs/monitoring.md#lakestreamjournalbehind
  - interval: 1m
    input_series:
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0x60
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 1x60
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="good"}'
        values: 0x5 300x55
      - series: 'lakestream_role_info{namespace="data", app_kubernetes_io_instance="good"}'
        values: 1x60
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="awaiting-recovery"}'
        values: 0x60
    alert_rule_test:
      - {alertname: LakestreamJournalNotBegun, eval_time: 29m}
      - alertname: LakestreamJournalNotBegun
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: "data/bad could not be rebuilt from its bucket: its journal has no checkpoint."
              runbook_url: docs/monitoring.md#lakestreamjournalnotbegun
  - interval: 1m
    input_series:
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 60x200
      - series: 'lakestream_journal_cut_timestamp_seconds{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 0+60x200
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="idle"}'
        values: 60x200
      - series: 'lakestream_journal_cut_timestamp_seconds{namespace="data", app_kubernetes_io_instance="idle"}'
        values: 120x200
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="woken"}'
        values: 60x125 7560x75
      - series: 'lakestream_journal_cut_timestamp_seconds{namespace="data", app_kubernetes_io_instance="woken"}'
        values: 120x123 7440+60x77
      - series: 'lakestream_journal_checkpoint_timestamp_seconds{namespace="data", app_kubernetes_io_instance="new"}'
        values: 0x200
      - series: 'lakestream_journal_cut_timestamp_seconds{namespace="data", app_kubernetes_io_instance="new"}'
        values: 9000x200
    alert_rule_test:
      - {alertname: LakestreamCheckpointOverdue, eval_time: 135m}
      - alertname: LakestreamCheckpointOverdue
        eval_time: 138m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: data/bad is over an hour late with a checkpoint of its journal.
              runbook_url: docs/monitoring.md#lakestreamcheckpointoverdue
  - interval: 1m
    input_series:
      - series: 'lakestream_table_lag_seconds{namespace="data", app_kubernetes_io_instance="bad", catalog="lake"}'
        values: 0+60x30
      - series: 'lakestream_table_lag_seconds{namespace="data", app_kubernetes_io_instance="good", catalog="lake"}'
        values: 30x30
    alert_rule_test:
      - {alertname: LakestreamTableBehind, eval_time: 25m}
      - alertname: LakestreamTableBehind
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, catalog: lake}
            exp_annotations:
              summary: A table of data/bad in lake is over 15 minutes behind.
              runbook_url: docs/monitoring.md#lakestreamtablebehind
  - interval: 1m
    input_series:
      - series: 'lakestream_table_streams{namespace="data", app_kubernetes_io_instance="bad", catalog="lake", state="SUSPENDED"}'
        values: 1x30
      - series: 'lakestream_table_streams{namespace="data", app_kubernetes_io_instance="good", catalog="lake", state="SUSPENDED"}'
        values: 0x30
      - series: 'lakestream_table_streams{namespace="data", app_kubernetes_io_instance="good", catalog="lake", state="PAUSED"}'
        values: 1x30
    alert_rule_test:
      - {alertname: LakestreamTableStopped, eval_time: 9m}
      - alertname: LakestreamTableStopped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, catalog: lake, state: SUSPENDED}
            exp_annotations:
              summary: A table of data/bad in lake is SUSPENDED.
              runbook_url: docs/monitoring.md#lakestreamtablestopped
  - interval: 1m
    input_series:
      - series: 'lakestream_held_tables{namespace="data", app_kubernetes_io_instance="bad"}'
        values: 1x30
      - series: 'lakestream_held_tables{namespace="data", app_kubernetes_io_instance="good"}'
        values: 1x2 0x30
    alert_rule_test:
      - {alertname: LakestreamTablePolicyMissing, eval_time: 9m}
      - alertname: LakestreamTablePolicyMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad}
            exp_annotations:
              summary: >-
                A table of data/bad has lost its policy, and the records that it lacks are kept for
                only seven days.
              runbook_url: docs/monitoring.md#lakestreamtablepolicymissing
  - interval: 1m
    input_series:
      - series: 'lakestream_table_catalog_up{namespace="data", app_kubernetes_io_instance="bad", catalog="lake"}'
        values: 0x30
      - series: 'lakestream_table_catalog_up{namespace="data", app_kubernetes_io_instance="good", catalog="lake"}'
        values: 0x5 1x30
    alert_rule_test:
      - {alertname: LakestreamCatalogUnreachable, eval_time: 9m}
      - alertname: LakestreamCatalogUnreachable
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, catalog: lake}
            exp_annotations:
              summary: data/bad cannot reach the table catalog lake.
              runbook_url: docs/monitoring.md#lakestreamcatalogunreachable
  - interval: 1m
    input_series:
      - series: 'lakestream_table_records_total{namespace="data", app_kubernetes_io_instance="bad", catalog="lake", outcome="dead_letter"}'
        values: _x20 1x10
      - series: 'lakestream_table_records_total{namespace="data", app_kubernetes_io_instance="good", catalog="lake", outcome="dead_letter"}'
        values: 3x30
      - series: 'lakestream_table_records_total{namespace="data", app_kubernetes_io_instance="good", catalog="lake", outcome="applied"}'
        values: 0+9x30
    alert_rule_test:
      - {alertname: LakestreamRecordsLeftOut, eval_time: 19m}
      - alertname: LakestreamRecordsLeftOut
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, catalog: lake, outcome: dead_letter}
            exp_annotations:
              summary: Records of data/bad did not reach their table in lake (dead_letter).
              runbook_url: docs/monitoring.md#lakestreamrecordsleftout
  - interval: 1m
    input_series:
      - series: 'lakestream_table_misfit_ratio{namespace="data", app_kubernetes_io_instance="bad", stream="shop/orders", kind="ValuesRescued", field="total", hint="{name: total, type: string}"}'
        values: _x10 0.25x20
      - series: 'lakestream_table_misfit_ratio{namespace="data", app_kubernetes_io_instance="bad", stream="shop/clicks", kind="BadRecords"}'
        values: _x10 0.9x20
      - series: 'lakestream_table_misfit_ratio{namespace="data", app_kubernetes_io_instance="good", stream="shop/orders", kind="BadRecords"}'
        values: _x10 0.5x3 stale
    alert_rule_test:
      - {alertname: LakestreamRecordsDoNotFit, eval_time: 14m}
      - alertname: LakestreamRecordsDoNotFit
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, stream: shop/orders, kind: ValuesRescued, field: total, hint: "{name: total, type: string}"}
            exp_annotations:
              summary: "In data/bad, 25% of the recent records of shop/orders have rescued values, most often for the field total. Add {name: total, type: string} to the policy's columns."
              runbook_url: docs/monitoring.md#lakestreamrecordsdonotfit
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, stream: shop/clicks, kind: BadRecords}
            exp_annotations:
              summary: In data/bad, 90% of the recent records of shop/clicks are bad.
              runbook_url: docs/monitoring.md#lakestreamrecordsdonotfit
  - interval: 1m
    input_series:
      - series: 'lakestream_operator_leader{namespace="bad", pod="a"}'
        values: 1x10 stale
      - series: 'lakestream_operator_leader{namespace="good", pod="a"}'
        values: 1x10 stale
      - series: 'lakestream_operator_leader{namespace="bad", pod="b"}'
        values: 0x30
      - series: 'lakestream_operator_leader{namespace="good", pod="b"}'
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: LakestreamOperatorDown, eval_time: 15m}
      - alertname: LakestreamOperatorDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: No operator leads in bad.
              runbook_url: docs/monitoring.md#lakestreamoperatordown
  - interval: 1m
    input_series:
      - series: 'lakestream_operator_reconciles_total{namespace="bad", outcome="error"}'
        values: 0+5x30
      - series: 'lakestream_operator_reconciles_total{namespace="good", outcome="error"}'
        values: 0+1x30
      - series: 'lakestream_operator_reconciles_total{namespace="bad", outcome="success"}'
        values: 0+20x30
      - series: 'lakestream_operator_reconciles_total{namespace="good", outcome="success"}'
        values: 0+20x30
    alert_rule_test:
      - {alertname: LakestreamReconcilesFailing, eval_time: 14m}
      - alertname: LakestreamReconcilesFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: Over 10% of the passes of the operator in bad fail.
              runbook_url: docs/monitoring.md#lakestreamreconcilesfailing
  - interval: 1m
    input_series:
      - series: 'lakestream_operator_resources{namespace="bad", kind="Stream", ready="false"}'
        values: 1x30
      - series: 'lakestream_operator_resources{namespace="good", kind="Stream", ready="false"}'
        values: 1x5 0x30
    alert_rule_test:
      - {alertname: LakestreamResourcesNotReady, eval_time: 14m}
      - alertname: LakestreamResourcesNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad, kind: Stream}
            exp_annotations:
              summary: A Stream is not Ready.
              runbook_url: docs/monitoring.md#lakestreamresourcesnotready
  - interval: 1m
    input_series:
      - series: 'lakestream_mirror_lag_seconds{namespace="data", app_kubernetes_io_instance="bad", mirror="old", topic="a"}'
        values: 1200x30
      - series: 'lakestream_mirror_lag_seconds{namespace="data", app_kubernetes_io_instance="bad", mirror="old", topic="b"}'
        values: 0x30
      - series: 'lakestream_mirror_lag_seconds{namespace="data", app_kubernetes_io_instance="good", mirror="old", topic="a"}'
        values: 1200x5 30x25
    alert_rule_test:
      - {alertname: LakestreamMirrorBehind, eval_time: 9m}
      - alertname: LakestreamMirrorBehind
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, mirror: old}
            exp_annotations:
              summary: The mirror old of data/bad is 20m 0s behind its source.
              runbook_url: docs/monitoring.md#lakestreammirrorbehind
  - interval: 1m
    input_series:
      - series: 'lakestream_mirror_source_up{namespace="data", app_kubernetes_io_instance="bad", mirror="old"}'
        values: 0x30
      - series: 'lakestream_mirror_topic_state{namespace="data", app_kubernetes_io_instance="bad-topic", mirror="old", topic="a", state="Failed"}'
        values: 1x30
      - series: 'lakestream_mirror_problems{namespace="data", app_kubernetes_io_instance="bad-schemas", mirror="old", kind="schemas"}'
        values: 1x30
      - series: 'lakestream_mirror_source_up{namespace="data", app_kubernetes_io_instance="good", mirror="old"}'
        values: 0x5 1x25
      - series: 'lakestream_mirror_topic_state{namespace="data", app_kubernetes_io_instance="good", mirror="old", topic="a", state="Promoting"}'
        values: 1x30
      - series: 'lakestream_mirror_problems{namespace="data", app_kubernetes_io_instance="good", mirror="old", kind="groups"}'
        values: 0x30
    alert_rule_test:
      - {alertname: LakestreamMirrorStopped, eval_time: 9m}
      - alertname: LakestreamMirrorStopped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, mirror: old}
            exp_annotations:
              summary: The mirror old of data/bad is not copying all that it should.
              runbook_url: docs/monitoring.md#lakestreammirrorstopped
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad-topic, mirror: old}
            exp_annotations:
              summary: The mirror old of data/bad-topic is not copying all that it should.
              runbook_url: docs/monitoring.md#lakestreammirrorstopped
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad-schemas, mirror: old}
            exp_annotations:
              summary: The mirror old of data/bad-schemas is not copying all that it should.
              runbook_url: docs/monitoring.md#lakestreammirrorstopped
  # Its pods are gone. From minute 30 so is its StreamMirror.
  - interval: 1m
    input_series:
      - series: 'lakestream_mirror_source_up{namespace="data", app_kubernetes_io_instance="bad", mirror="old"}'
        values: 1x5 stale
      - series: 'lakestream_mirror_source_up{namespace="data", app_kubernetes_io_instance="good", mirror="old"}'
        values: 1x40
      - series: 'lakestream_operator_resources{namespace="system", kind="StreamMirror", ready="false"}'
        values: 0x5 1x23 0x10
    alert_rule_test:
      - {alertname: LakestreamMirrorStopped, eval_time: 15m}
      - alertname: LakestreamMirrorStopped
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, mirror: old}
            exp_annotations:
              summary: The mirror old of data/bad is not copying all that it should.
              runbook_url: docs/monitoring.md#lakestreammirrorstopped
      - {alertname: LakestreamMirrorStopped, eval_time: 32m}
  - interval: 1m
    input_series:
      - series: 'lakestream_mirror_missed_offsets{namespace="data", app_kubernetes_io_instance="bad", mirror="old", topic="a"}'
        values: 0x69 5x80
      - series: 'lakestream_mirror_missed_offsets{namespace="data", app_kubernetes_io_instance="good", mirror="old", topic="a"}'
        values: 5x150
    alert_rule_test:
      - {alertname: LakestreamMirrorMissedRecords, eval_time: 65m}
      - alertname: LakestreamMirrorMissedRecords
        eval_time: 71m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, app_kubernetes_io_instance: bad, mirror: old, topic: a}
            exp_annotations:
              summary: The source of a deleted records before data/bad had copied them.
              runbook_url: docs/monitoring.md#lakestreammirrormissedrecords
      - {alertname: LakestreamMirrorMissedRecords, eval_time: 135m}
  - interval: 1m
    input_series:
      - series: 'lakestream_mirror_grown_after_promotion_offsets{namespace="data", app_kubernetes_io_instance="bad", mirror="old", topic="a"}'
        values: 0x5 1x5
      - series: 'lakestream_mirror_grown_after_promotion_offsets{namespace="data", app_kubernetes_io_instance="good", mirror="old", topic="a"}'
        values: 0x10
    alert_rule_test:
      - {alertname: LakestreamMirrorSourceGrew, eval_time: 5m}
      - alertname: LakestreamMirrorSourceGrew
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, app_kubernetes_io_instance: bad, mirror: old, topic: a}
            exp_annotations:
              summary: A producer has written to the source of a since data/bad promoted it.
              runbook_url: docs/monitoring.md#lakestreammirrorsourcegrew
