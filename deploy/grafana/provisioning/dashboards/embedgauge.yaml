apiVersion: 1
providers:
  - name: embedgauge
    type: file
    folder: embedgauge
    options:
      path: /etc/grafana/dashboards
