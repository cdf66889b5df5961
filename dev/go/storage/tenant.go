// Joins Kubernetes' own package of test servers, so that its storage tests can run on tenants.

package testserver

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"os"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
)

type tenant struct {
	Endpoints     []string
	CA, Cert, Key string
}

var taken atomic.Int64

// RunEtcd gives each test an empty tenant from the file that TENANTS names. Without that variable
// the test gets the embedded etcd, as it does upstream.
func RunEtcd(t testing.TB, config *embed.Config) *kubernetes.Client {
	path := os.Getenv("TENANTS")
	if path == "" {
		return runEmbeddedEtcd(t, config)
	}
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile(path)
	check(err)
	var tenants []tenant
	check(json.Unmarshal(text, &tenants))
	index := int(taken.Add(1)) - 1
	if index >= len(tenants) {
		t.Fatalf("all %d tenants are used", len(tenants))
	}
	own := tenants[index]

	identity, err := tls.X509KeyPair([]byte(own.Cert), []byte(own.Key))
	check(err)
	secure := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{identity}}
	secure.RootCAs.AppendCertsFromPEM([]byte(own.CA))
	client, err := kubernetes.New(clientv3.Config{Endpoints: own.Endpoints, TLS: secure, Logger: zap.NewNop()})
	check(err)
	t.Cleanup(func() { client.Close() })

	// Some tests count the calls, and expect these two types.
	lists := storagetesting.NewKubernetesRecorder(client.Kubernetes)
	client.KV, client.Kubernetes = storagetesting.NewKVRecorder(client.KV, lists), lists
	return client
}
