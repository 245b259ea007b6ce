# Build the Dockerfile, push it, and put its name in place of `rankwatch:0.1.0`. Then:
#   kubectl create secret generic rankwatch --from-literal=RANKWATCH_TOKEN=... \
#       --from-literal=RANKWATCH_DB=postgresql://... --from-literal=RANKWATCH_WEBHOOK_SECRET=whsec_...
#   kubectl create secret generic rankwatch-agent --from-literal=RANKWATCH_TOKEN=<an agent token>
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankwatch
spec:
  replicas: 2
  selector:
    matchLabels: {app: rankwatch}
  template:
    metadata:
      labels: {app: rankwatch}
    spec:
      containers:
        - name: server
          image: rankwatch:0.1.0
          envFrom:
            - secretRef: {name: rankwatch}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: RANKWATCH_PEER_URL, value: "http://$(POD_IP):7430"}
            - {name: RANKWATCH_PUBLIC_URL, value: "http://rankwatch-server:7430"}
          ports:
            - containerPort: 7430
          readinessProbe:
            tcpSocket: {port: 7430}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
# Do not name it `rankwatch`: Kubernetes would then set RANKWATCH_PORT in every pod.
apiVersion: v1
kind: Service
metadata:
  name: rankwatch-server
spec:
  selector: {app: rankwatch}
  ports:
    - port: 7430
---
# For jobs that do not use `rankwatch run`. A pod that mounts /run/rankwatch, and has it on its
# PYTHONPATH, gets the probe. Any other is judged by its stacks.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rankwatch-agent
spec:
  selector:
    matchLabels: {app: rankwatch-agent}
  template:
    metadata:
      labels: {app: rankwatch-agent}
    spec:
      hostPID: true
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: agent
          image: rankwatch:0.1.0
          args: [agent, --server, "http://rankwatch-server:7430"]
          envFrom:
            - secretRef: {name: rankwatch-agent}
          env:
            - name: RANKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            runAsUser: 0
            capabilities: {add: [SYS_PTRACE]}
          volumeMounts:
            - {name: probe, mountPath: /run/rankwatch}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
      volumes:
        - name: probe
          hostPath: {path: /run/rankwatch, type: DirectoryOrCreate}
