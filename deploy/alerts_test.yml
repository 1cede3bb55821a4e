# For `promtool test rules`. Each alert is quiet at first, then fires for one series and no other.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: KvferryEngineStalled
    interval: 1m
    input_series:
      - series: kvferry_engine_live{instance="a"}
        values: 1 1 0 0 0
      - series: kvferry_engine_live{instance="b"}
        values: 1 0 1 1 1
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryEngineStalled",alertstate="firing"}
        eval_time: 1m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryEngineStalled",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{instance="a",severity="critical"}', value: 1 }]
  - name: KvferryEngineStallsOften
    interval: 1m
    input_series:
      - series: kvferry_engine_stalls_total{instance="a"}
        values: 0 1 1 2 3 4
      - series: kvferry_engine_stalls_total{instance="b"}
        values: 0 0 1 1 1 1
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryEngineStallsOften",alertstate="firing"}
        eval_time: 2m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryEngineStallsOften",alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
  - name: KvferryPeerLost
    interval: 1m
    input_series:
      - series: kvferry_peers_lost_total{instance="a"}
        values: 3 3 4 4
      - series: kvferry_peers_lost_total{instance="b"}
        values: 3 3 0 0
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryPeerLost",alertstate="firing"}
        eval_time: 1m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryPeerLost",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
  - name: KvferryPeerUnreachable
    interval: 1m
    input_series:
      - series: kvferry_dials_failed_total{instance="a"}
        values: 0+5x10
      - series: kvferry_dials_failed_total{instance="b"}
        values: 0 9+0x10
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryPeerUnreachable",alertstate="firing"}
        eval_time: 4m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryPeerUnreachable",alertstate="firing"})
        eval_time: 8m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
  - name: KvferryCredentialsRefused
    interval: 1m
    input_series:
      - series: kvferry_handshakes_refused_total{kvferry_reason="secret"}
        values: 0 0 1 1
      - series: kvferry_handshakes_refused_total{kvferry_reason="protocol"}
        values: 0+1x3
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryCredentialsRefused",alertstate="firing"}
        eval_time: 1m
      - expr: sum by (kvferry_reason, severity) (ALERTS{alertname="KvferryCredentialsRefused",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{kvferry_reason="secret",severity="critical"}', value: 1 }]
  - name: KvferryPeersDiffer
    interval: 1m
    input_series:
      - series: kvferry_handshakes_refused_total{kvferry_reason="mismatch"}
        values: 0+1x15
      - series: kvferry_handshakes_refused_total{kvferry_reason="incomplete"}
        values: 0+1x15
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryPeersDiffer",alertstate="firing"}
        eval_time: 9m
      - expr: sum by (kvferry_reason, severity) (ALERTS{alertname="KvferryPeersDiffer",alertstate="firing"})
        eval_time: 13m
        exp_samples: [{ labels: '{kvferry_reason="mismatch",severity="warning"}', value: 1 }]
  - name: KvferryCredentialsStale
    interval: 1m
    input_series:
      - series: kvferry_credentials_stale{instance="a"}
        values: 0 1+0x8
      - series: kvferry_credentials_stale{instance="b"}
        values: 0 1 0+0x7
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryCredentialsStale",alertstate="firing"}
        eval_time: 4m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryCredentialsStale",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
  - name: KvferryTransfersFailing
    interval: 1m
    input_series:
      - series: kvferry_session_outcomes_total{job="a",kvferry_scope="remote_deliver",kvferry_cause="none"}
        values: 0+90x15
      - series: kvferry_session_outcomes_total{job="a",kvferry_scope="remote_deliver",kvferry_cause="deadline"}
        values: 0+10x15
      - series: kvferry_session_outcomes_total{job="b",kvferry_scope="remote_deliver",kvferry_cause="not_found"}
        values: 0+99x15
      - series: kvferry_session_outcomes_total{job="b",kvferry_scope="remote_deliver",kvferry_cause="deadline"}
        values: 0+1x15
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryTransfersFailing",alertstate="firing"}
        eval_time: 9m
      - expr: sum by (job, severity) (ALERTS{alertname="KvferryTransfersFailing",alertstate="firing"})
        eval_time: 13m
        exp_samples: [{ labels: '{job="a",severity="critical"}', value: 1 }]
  - name: KvferryDamagedBytes
    interval: 1m
    input_series:
      - series: kvferry_session_outcomes_total{kvferry_cause="corrupt"}
        values: _ _ 1 1
      - series: kvferry_session_outcomes_total{kvferry_cause="none"}
        values: 0+1x3
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryDamagedBytes",alertstate="firing"}
        eval_time: 1m
      - expr: sum by (kvferry_cause, severity) (ALERTS{alertname="KvferryDamagedBytes",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{kvferry_cause="corrupt",severity="critical"}', value: 1 }]
  - name: KvferrySlotsQuarantined
    interval: 1m
    input_series:
      - series: kvferry_quarantine_age_seconds{instance="a"}
        values: 0+60x4
      - series: kvferry_quarantine_age_seconds{instance="b"}
        values: 0 5 0 5 0
    promql_expr_test:
      - expr: ALERTS{alertname="KvferrySlotsQuarantined",alertstate="firing"}
        eval_time: 2m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferrySlotsQuarantined",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
  - name: KvferrySlowPath
    interval: 1m
    input_series:
      - series: kvferry_fallbacks_total{kvferry_kind="read"}
        values: _ _ 1 1
      - series: kvferry_fallbacks_total{kvferry_kind="puts"}
        values: 0 0 0 0
    promql_expr_test:
      - expr: ALERTS{alertname="KvferrySlowPath",alertstate="firing"}
        eval_time: 1m
      - expr: sum by (kvferry_kind, severity) (ALERTS{alertname="KvferrySlowPath",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{kvferry_kind="read",severity="info"}', value: 1 }]
  - name: KvferryDirectoryFailing
    interval: 1m
    input_series:
      - series: kvferry_directory_failures_total{instance="a"}
        values: 0+5x10
      - series: kvferry_directory_failures_total{instance="b"}
        values: 0 9+0x10
    promql_expr_test:
      - expr: ALERTS{alertname="KvferryDirectoryFailing",alertstate="firing"}
        eval_time: 4m
      - expr: sum by (instance, severity) (ALERTS{alertname="KvferryDirectoryFailing",alertstate="firing"})
        eval_time: 8m
        exp_samples: [{ labels: '{instance="a",severity="warning"}', value: 1 }]
