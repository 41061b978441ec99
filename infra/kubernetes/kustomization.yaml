# A fleet in one namespace. docs/clusters.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trialfleet

# Build infra/Containerfile, push it to your registry, and name it here.
images:
  - name: trialfleet
    newName: registry.example/trialfleet
    newTag: "1"

resources:
  - namespace.yaml
  - servers.yaml
  - coordinator.yaml
  - workers.yaml
  - web.yaml
  - network-policies.yaml
  - keda.yaml # without KEDA, remove this line and use `kubectl scale`
