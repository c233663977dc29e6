apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
oomScoreAdj: 0
failSwapOn: false
# The host's disk may be nearly full, and images cannot be pulled again.
evictionHard: { nodefs.available: 0%, imagefs.available: 0% }
imageGCHighThresholdPercent: 100
