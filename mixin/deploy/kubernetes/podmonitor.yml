# llmtrace listens on 127.0.0.1:19464 by default, which nothing outside the pod can reach.
# The pod template of each service needs:
#
#   metadata:
#     labels:
#       app.kubernetes.io/name: my-service
#       llmtrace: enabled
#   spec:
#     containers:
#       - env:
#           - {name: LLMTRACE_LISTEN, value: "0.0.0.0:19464"}
#         ports:
#           - {name: llmtrace, containerPort: 19464}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: llmtrace
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      llmtrace: enabled
  podMetricsEndpoints:
    - port: llmtrace
      interval: 15s
      relabelings:
        # Alerts and dashboards tell services apart by job, so staging must not share production's.
        - sourceLabels:
            - __meta_kubernetes_namespace
            - __meta_kubernetes_pod_label_app_kubernetes_io_name
          separator: /
          targetLabel: job
