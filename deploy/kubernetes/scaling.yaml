# For KEDA 2.15 or later.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: engine}
spec:
  scaleTargetRef: {name: engine}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 600
  initialCooldownPeriod: 1800  # the first worker must join, or the gateway never learns of the model
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.fabric.svc:9090
        # Every gateway reports the same totals, hence max.
        query: max(fabric_queued_jobs{model="chat"} + fabric_running_jobs{model="chat"})
        threshold: "48"  # jobs for each replica: three quarters of its slots
        ignoreNullValues: "false"  # no data must not read as no work
