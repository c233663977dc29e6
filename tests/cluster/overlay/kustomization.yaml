# What a user's overlay has, and what it takes to fit six pods on a small node and reach them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pinfold
resources: [../../../deploy/kubernetes]

images:
  - { name: sandboxd, newName: pinfold-cluster-test/sandboxd }

configMapGenerator:
  - name: sandboxd-store
    behavior: merge
    literals: [AWS_ENDPOINT=STORE_ENDPOINT, AWS_ALLOW_HTTP=true]

patches:
  - target: { kind: Deployment }
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/imagePullPolicy, value: Never }
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests
        value: { cpu: 100m, memory: 256Mi }
  - target: { kind: Service }
    patch: |
      - { op: add, path: /spec/type, value: NodePort }
      - { op: add, path: /spec/ports/0/nodePort, value: 30000 }
