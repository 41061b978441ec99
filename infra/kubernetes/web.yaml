# The dashboard and Flower. Both need a login, and neither is exposed outside the cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dashboard
spec:
  selector:
    matchLabels: { app: dashboard }
  template:
    metadata:
      labels: { app: dashboard }
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dashboard
          image: trialfleet
          args: [dashboard, --address=0.0.0.0, --port=8484]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
            - name: TRIALFLEET_LEDGER
              valueFrom: { secretKeyRef: { name: ledger, key: url } }
            - name: TRIALFLEET_DASHBOARD_AUTH
              valueFrom: { secretKeyRef: { name: logins, key: dashboard } }
          envFrom:
            - secretRef: { name: store, optional: true }
          ports:
            - { name: http, containerPort: 8484 }
          startupProbe: { tcpSocket: { port: http }, periodSeconds: 2, failureThreshold: 900 }
          readinessProbe: { tcpSocket: { port: http }, timeoutSeconds: 5 }
          livenessProbe: { tcpSocket: { port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: home, mountPath: /home/trialfleet }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: home, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: dashboard
spec:
  selector: { app: dashboard }
  ports:
    - { name: http, port: 8484 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
spec:
  selector:
    matchLabels: { app: flower }
  template:
    metadata:
      labels: { app: flower }
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: flower
          image: trialfleet
          args: [flower, --address=0.0.0.0, --port=5555]
          env:
            - name: TRIALFLEET_BROKER
              valueFrom: { secretKeyRef: { name: broker, key: url } }
            - name: TRIALFLEET_FLOWER_AUTH
              valueFrom: { secretKeyRef: { name: logins, key: flower } }
          ports:
            - { name: http, containerPort: 5555 }
          startupProbe: { tcpSocket: { port: http }, periodSeconds: 2, failureThreshold: 900 } # it waits for its servers
          readinessProbe: { httpGet: { port: http, path: /healthcheck }, timeoutSeconds: 5 }
          livenessProbe: { tcpSocket: { port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: 50m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: home, mountPath: /home/trialfleet }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: home, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: { app: flower }
  ports:
    - { name: http, port: 5555 }
