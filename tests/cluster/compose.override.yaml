# Laid over deploy/compose.yaml. Nothing is published, and no packet or name leaves the networks.
name: pinfold-cluster-test

x-replica: &replica
  ports: !reset []
  dns: 127.0.0.1
  # A test decides when a replica comes back.
  restart: "no"

services:
  replica-1: *replica
  replica-2: *replica
  replica-3: *replica
  store: { dns: 127.0.0.1 }

  node:
    image: pinfold-cluster-test/node
    command: /node/boot
    hostname: node
    networks: [store]
    dns: 127.0.0.1
    environment: { KUBECONFIG: /run/kubeconfig }
    # What running containers takes. Unlike `privileged`, it leaves the host's sysctls read-only.
    cap_add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
    security_opt: [apparmor=unconfined, seccomp=unconfined]
    cgroup: private
    tmpfs: ["/run:exec"]
    volumes:
      - ${CLUSTER_TOOLS}:/tools:ro
      - ../tests/cluster/node:/node:ro
      - /var/lib/containerd
      - /var/lib/kubelet

networks:
  replicas: { internal: true }
