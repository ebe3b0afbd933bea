"""`clanker serve`."""

from clanker.cli.subcommand import command_of
from clanker.errors import import_extra
from clanker.inference.options import DeviceOptions, ParentOptions, SamplingOptions
from clanker.serving.options import CapacityOptions, ListenOptions


@command_of(
    ListenOptions,
    CapacityOptions,
    SamplingOptions,
    ParentOptions,
    DeviceOptions,
    arguments="MODEL",
    example="clanker serve checkpoints/smol --port 8000",
)
def command(
    name: str,
    options: ListenOptions,
    capacity: CapacityOptions,
    sampling: SamplingOptions,
    parent: ParentOptions,
    device: DeviceOptions,
) -> None:
    """Serve a model with OpenAI's protocol, and a page. The sampling options are defaults."""
    from clanker.export.engines import refuse_to_serve_drafter
    from clanker.model_loading.files import open_model

    options.check()
    files = open_model(name).with_parent_at(parent.parent)
    refuse_to_serve_drafter(files)
    server = import_extra("clanker.serving.server", "serve", "clanker serve")
    with server.listen(options) as listener:
        from clanker.inference.loaded_model import LoadedModel
        from clanker.serving.service import Service

        model = LoadedModel(files, device.device, device.compiled)
        service, address = Service(model, sampling, capacity), server.address_of(listener)
        print(f"Serving {service.name} at {address}/v1\nIts page is at {address}/", flush=True)
        server.serve(service, listener, options)
