groups:
  - name: rankwatch
    rules:
      - alert: TrainingJobHung
        expr: max by (training_job) (rankwatch_job_hung) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.training_job }} is stalled. The rankwatch dashboard names the culprit."
      - alert: RankwatchCannotAlert
        expr: absent(rankwatch_database_up) or rankwatch_database_up == 0 or rankwatch_webhook_deliveries_failing > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: rankwatch is down, has lost its database, or cannot deliver alerts.
