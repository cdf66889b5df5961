// Runs cert-manager's own controllers for self-signed and CA issuers, in the namespace that is named.
// With "crds" it prints their definitions. Its released command is in a module that `go get` cannot fetch.
package main

import (
	"context"
	"embed"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/cert-manager/cert-manager/pkg/controller"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/approver"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/ca"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/selfsigned"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/issuing"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/keymanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/readiness"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/requestmanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/trigger"
	_ "github.com/cert-manager/cert-manager/pkg/controller/issuers"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/ca"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/selfsigned"
)

// The build copies them here from cert-manager's module.
//
//go:embed cert-manager.io_*.yaml
var definitions embed.FS

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: cert-manager crds|NAMESPACE")
	}
	if os.Args[1] == "crds" {
		for _, file := range must(definitions.ReadDir(".")) {
			fmt.Printf("---\n%s\n", must(definitions.ReadFile(file.Name())))
		}
		return
	}

	ctx := context.Background()
	options := controller.ContextOptions{Kubeconfig: os.Getenv("KUBECONFIG"), Namespace: os.Args[1]}
	options.KubernetesAPIQPS, options.KubernetesAPIBurst = 100, 100
	options.CertificateRequestMinimumBackoffDuration = time.Second
	options.CertificateRequestMaximumBackoffDuration = time.Second
	factory := must(controller.NewContextFactory(ctx, options))
	ended := make(chan error)
	var loops []controller.Interface
	for _, create := range controller.Known() {
		loops = append(loops, must(create(factory)))
	}
	shared := must(factory.Build())
	shared.SharedInformerFactory.Start(ctx.Done())
	shared.KubeSharedInformerFactory.Start(ctx.Done())
	for _, loop := range loops {
		go func() { ended <- loop.Run(2, ctx) }()
	}
	log.Fatal(<-ended)
}
