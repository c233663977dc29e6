# A base to build on: it needs your image, your store and the Secret `sandboxd-keys`.
# See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pinfold

resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
  - network-policy.yaml

# Generated names end in a hash, so a change to either one rolls the pods.
configMapGenerator:
  - name: sandboxd-config
    files: [sandboxd.toml]
  - name: sandboxd-store
    literals:
      - STORE_URL=s3://sandboxes/pinfold
      - AWS_REGION=us-east-1
