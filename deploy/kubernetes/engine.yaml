# One model's pool: vLLM, with a worker as its sidecar. It has no replicas, since KEDA sets them.
apiVersion: apps/v1
kind: Deployment
metadata: {name: engine}
spec:
  selector: {matchLabels: {app: engine}}
  template:
    metadata: {labels: {app: engine}}
    spec:
      terminationGracePeriodSeconds: 90  # the worker's --grace, then the engine's own exit
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named "vllm" would set VLLM_PORT
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      initContainers:
        # Calls for a forgotten model are refused, and so would wake no pod. By default that takes a day.
        - name: remember
          image: inference-fabric
          args: [configure, --model-memory, "31536000"]
          envFrom: [{secretRef: {name: worker}}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.11.0
          # On loopback, so that nothing goes round the queue. The probes therefore run inside.
          command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct, --served-model-name, chat,
                    --max-num-seqs, "64", --host, 127.0.0.1, --port, "8000"]
          env: [{name: HF_HOME, value: /models}]
          startupProbe:
            exec: {command: [curl, --fail, --silent, "http://127.0.0.1:8000/health"]}
            timeoutSeconds: 5
            failureThreshold: 180  # half an hour to fetch and load the model
            terminationGracePeriodSeconds: 5  # as below
          livenessProbe:
            exec: {command: [curl, --fail, --silent, "http://127.0.0.1:8000/health"]}
            timeoutSeconds: 10
            failureThreshold: 6
            # A failed probe runs the stop hook too, but the worker stays, so the hook would wait out all 90 s.
            terminationGracePeriodSeconds: 5
          lifecycle:
            # Both containers are told to stop at once. The engine waits until the worker has drained and gone.
            preStop:
              exec:
                command: [bash, -c, "while (: </dev/tcp/127.0.0.1/9100) 2>/dev/null; do sleep 0.5; done"]
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
        - name: worker
          image: inference-fabric
          args: [worker, --engine, "http://127.0.0.1:8000", --capacity, "64", --grace, "60",
                 --metrics-host, 0.0.0.0, --metrics-port, "9100", --json-logs]
          env: [{name: FABRIC_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          envFrom: [{secretRef: {name: worker}}]
          ports: [{name: metrics, containerPort: 9100}]
          startupProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 2, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: worker-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: engine}
  ports: [{name: metrics, port: 9100, targetPort: metrics}]
