route:
  receiver: team
  # One message for all versions of an encoder that share a fault.
  group_by: [alertname, encoder, dataset]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h

receivers:
  # Until it has an integration, alerts show only on Alertmanager's own page.
  - name: team
    # webhook_configs:
    #   - url: https://pager.example.com/hook
