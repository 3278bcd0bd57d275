# `wireup check` on four nodes of a Kubernetes cluster. A pod's index is its rank.
# For another number of nodes, change completions, parallelism and WIREUP_SIZE together.
apiVersion: v1
kind: Service
metadata:
  name: wireup-check
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: wireup-check
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wireup-check
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A pod that fails must not end the others before rank 0 has printed the verdict.
  backoffLimitPerIndex: 0
  template:
    spec:
      subdomain: wireup-check
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: wireup-check
      containers:
        - name: check
          image: wireup # built from the Containerfile beside this file
          imagePullPolicy: IfNotPresent
          args: [check, --strict, --bandwidth]
          env:
            - name: WIREUP_SIZE
              value: "4"
            - name: WIREUP_ROOT
              value: wireup-check-0.wireup-check:29400
