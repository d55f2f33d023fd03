# docs/deploy.md has the steps, and the three secrets that this expects.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fabric
resources:
  - ../redis
  - ../prometheus
  - redis.yaml
  - gateway.yaml
  - engine.yaml
  - prometheus.yaml
  - scaling.yaml
images:
  - {name: inference-fabric, newTag: 0.1.0}  # add newName: your registry's
