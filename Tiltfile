# The development loop: `cargo xtask dev-up`, then `tilt up`. It needs Linux, helm and crane.
config.define_string('etcd-repository', usage='Where the images of etcd come from')
config.define_string('etcd-version', usage='The version of the development etcd')
settings = config.parse()
etcd_repository = settings.get('etcd-repository', 'gcr.io/etcd-development/etcd')
etcd_version = settings.get('etcd-version', '3.6.18')

# Tilt trusts kind by itself. This is the context of `cargo xtask node`.
allow_k8s_contexts('testbed')

# Cargo builds here, incrementally, and the image only wraps the result.
custom_build(
    'localhost/etcdetcetc',
    'crane push "$(cargo xtask image --debug)" "$EXPECTED_REF"',
    deps=['src', 'crates', 'Cargo.toml', 'Cargo.lock'],
    skips_local_docker=True,
    # The operator passes its image on to gateways.
    match_in_env_vars=True,
)
local_resource('generate', 'cargo xtask generate', deps=['crates/api'], auto_init=False)

k8s_yaml(encode_yaml({'apiVersion': 'v1', 'kind': 'Namespace', 'metadata': {'name': 'etcdetcetc'}}))
k8s_yaml(helm(
    'charts/etcdetcetc',
    name='etcdetcetc',
    namespace='etcdetcetc',
    set=['replicaCount=1', 'healthInterval=5s', 'resyncInterval=30s'],
))
k8s_resource('etcdetcetc', port_forwards=8080)

examples = read_yaml_stream('dev/examples/managed.yaml') + read_yaml_stream('dev/examples/tenants.yaml')
for example in examples:
    if example['kind'] == 'EtcdCluster':
        example['spec']['managed'].update(imageRepository=etcd_repository, version=etcd_version)
k8s_yaml(encode_yaml_stream(examples))
k8s_resource(
    new_name='examples',
    objects=[
        '%s:%s:%s' % (example['metadata']['name'], example['kind'], example['metadata']['namespace'])
        for example in examples
        if example['kind'] != 'Namespace'
    ],
    resource_deps=['etcdetcetc'],
)
local_resource(
    'examples-ready',
    'kubectl wait --for=condition=Ready --timeout=3m --all --all-namespaces etcdtenants',
    resource_deps=['examples'],
)
