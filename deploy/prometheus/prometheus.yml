global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: embedgauge # EmbedgaugeDown looks for this name
    # Each replica by its own address. Under one name their counters would take turns.
    dns_sd_configs:
      - names: [embedgauge]
        type: A
        port: 8000
        refresh_interval: 10s
