apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      terminationGracePeriodSeconds: 80  # the pause below, then --grace, and time to leave
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named "fabric" would set FABRIC_PORT
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: inference-fabric
          args: [gateway, --host, 0.0.0.0, --grace, "60", --json-logs]
          envFrom: [{secretRef: {name: gateway}}]
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          lifecycle:
            # SIGTERM closes the port at once, so it waits until the Service has stopped sending here.
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}, {name: files, mountPath: /var/lib/fabric}]
      volumes:
        - {name: tmp, emptyDir: {}}
        # Each pod's own, and lost with it. For the Files and Batches API, see "Files" in docs/deploy.md.
        - {name: files, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8080, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # one that has lost Redis must still be scraped
  selector: {app: gateway}
  ports: [{name: http, port: 8080, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: gateway}}
