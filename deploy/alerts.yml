# Prometheus rules for kvferry. docs/kubernetes.md says how to load them.
groups:
  - name: kvferry
    rules:
      - alert: KvferryEngineStalled
        expr: kvferry_engine_live == 0
        for: 10s
        labels: { severity: critical }
        annotations:
          summary: The engine's loop has stalled or failed, and every transfer with it.
          action: Look for a hung GPU, a lack of CPU or memory, or a waker that blocks. Restart it if it stays.

      - alert: KvferryEngineStallsOften
        expr: increase(kvferry_engine_stalls_total[15m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: The engine's loop keeps stalling for a second or more.
          action: Check the container's CPU throttling and memory pressure.

      - alert: KvferryPeerLost
        expr: increase(kvferry_peers_lost_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A peer died or was cut off without draining.
          action: Find the pod that restarted. If it was rolled, drain its engine before it exits.

      - alert: KvferryPeerUnreachable
        expr: increase(kvferry_dials_failed_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Hints keep naming a peer that does not resolve or listen.
          action: Run `kvferry doctor --peer` from this pod, and check the router's list of sources.

      - alert: KvferryCredentialsRefused
        expr: increase(kvferry_handshakes_refused_total{kvferry_reason=~"secret|tls|certificate"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Handshakes are refused over the secret or the certificates.
          action: The engine's log names the peer and the fault. Finish or undo any rotation, and keep TLS scanners off the port.

      - alert: KvferryPeersDiffer
        expr: increase(kvferry_handshakes_refused_total{kvferry_reason=~"mismatch|ucx"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Peers differ in their model or transport, or UCX does not link them.
          action: The engine's log names the difference. Route each model's requests to its own ranks.

      - alert: KvferryCredentialsStale
        expr: kvferry_credentials_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The secret or TLS files are unusable, so their earlier contents are in use.
          action: The engine's log names the file. A restart would fail until it is corrected.

      - alert: KvferryTransfersFailing
        expr: |
          sum by (job) (rate(kvferry_session_outcomes_total{kvferry_scope=~"remote_.*",
            kvferry_cause!~"none|not_found|state_missing|store_full|cancelled|aborted|shutdown"}[5m]))
          / sum by (job) (rate(kvferry_session_outcomes_total{kvferry_scope=~"remote_.*"}[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of deliveries and fetches fail, not counting misses, cancels and drains.
          action: The dashboard shows the causes.

      - alert: KvferryDamagedBytes
        # The series appears with its first failure, which `increase` alone would miss.
        expr: |
          increase(kvferry_session_outcomes_total{kvferry_cause="corrupt"}[15m]) > 0
          or (kvferry_session_outcomes_total{kvferry_cause="corrupt"}
            unless kvferry_session_outcomes_total{kvferry_cause="corrupt"} offset 15m)
        labels: { severity: critical }
        annotations:
          summary: A checksum differed between two pools. The damaged bytes were not committed.
          action: Check the memory and the network of both hosts.

      - alert: KvferrySlotsQuarantined
        expr: kvferry_quarantine_age_seconds > 120
        labels: { severity: warning }
        annotations:
          summary: Slots have waited two minutes for proof that a source has stopped writing.
          action: If the source is dead, say so with `confirm_dead`. Otherwise resume or kill it.

      - alert: KvferrySlowPath
        # A fallback at the start comes before the first scrape, which `increase` alone would miss.
        expr: |
          increase(kvferry_fallbacks_total[30m]) > 0
          or (kvferry_fallbacks_total > 0 unless kvferry_fallbacks_total offset 30m)
        labels: { severity: info }
        annotations:
          summary: A peer got a slower transport or lane than it should.
          action: The engine's log has the remedy, and so does `kvferry doctor --peer`.

      - alert: KvferryDirectoryFailing
        expr: increase(kvferry_directory_failures_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The directory's server does not answer, so other ranks' blocks are misses.
          action: Check the server, its URL and its password.
