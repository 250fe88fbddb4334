# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: embedgauge
  labels:
    app.kubernetes.io/name: embedgauge
    # kube-prometheus-stack loads only what carries the name of its Helm release.
    release: kube-prometheus-stack
spec:
  # Gives job="embedgauge", which EmbedgaugeDown looks for, whatever a Service is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: embedgauge
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
