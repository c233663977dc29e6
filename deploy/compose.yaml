# Three replicas and an S3 store on one machine. Each of the three ports serves every sandbox.
# See docs/kubernetes.md.
name: sandboxd

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: sandboxd
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?set it to a random string}

x-replica: &replica
  image: ${SANDBOXD_IMAGE:-sandboxd}
  pull_policy: never
  environment:
    <<: *store-keys
    AWS_ENDPOINT: http://store:8333
    AWS_ALLOW_HTTP: "true"
    AWS_REGION: us-east-1
    PINFOLD_SANDBOXD_API_KEY: ${PINFOLD_SANDBOXD_API_KEY:?set it to e2b_ and some random hex digits}
  networks: [replicas, store]
  depends_on:
    bucket: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:49900/readyz')"]
    interval: 5s
  restart: unless-stopped
  # 30 s for running steps, and the rest for saving. What is unsaved after that is lost.
  stop_grace_period: 2m
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-seaweedfs: &seaweedfs
  image: ${STORE_IMAGE:-chrislusf/seaweedfs:4.18}

services:
  replica-1:
    <<: *replica
    command: --store s3://sandboxes/${STORE_PREFIX:-compose} --advertise http://replica-1:49900
    ports: ["127.0.0.1:49901:49900"]
  replica-2:
    <<: *replica
    command: --store s3://sandboxes/${STORE_PREFIX:-compose} --advertise http://replica-2:49900
    ports: ["127.0.0.1:49902:49900"]
  replica-3:
    <<: *replica
    command: --store s3://sandboxes/${STORE_PREFIX:-compose} --advertise http://replica-3:49900
    ports: ["127.0.0.1:49903:49900"]

  store:
    <<: *seaweedfs
    # The master, volume and filer ask for no key, so they stay on the container's loopback.
    # The filer runs apart, to be given the master's full address. Otherwise it is redirected, and
    # a race in reconnecting can leave the master flooding it for good.
    entrypoint:
      - sh
      - -c
      - |
        weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
          -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0 &
        server=$$!
        weed filer -defaultStoreDir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 \
          -master=127.0.0.1:9333.19333 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 &
        trap "kill $$! $$server; wait" TERM
        wait $$!
    environment: *store-keys
    networks: [store]
    volumes: ["store:/data"]
    restart: unless-stopped

  # Makes the bucket unless it is there. A new store holds back writes for its first 15 s.
  bucket:
    <<: *seaweedfs
    entrypoint:
      - sh
      - -c
      - |
        ask() { echo "$$1" | weed shell -master=127.0.0.1:9333.19333 -filer=127.0.0.1:8888; }
        until ask s3.bucket.list | grep -w sandboxes; do
          ask "s3.bucket.create -name sandboxes"
          sleep 16
        done
    network_mode: service:store

networks:
  replicas:
  store: { internal: true }

volumes:
  store:
