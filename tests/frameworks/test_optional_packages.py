"""What happens without a package that elbowroom can use but does not install."""

import textwrap

# `hide` makes packages look as if they had never been installed.
HIDING = """
import importlib.machinery
def hide(*packages):
    class Finder(importlib.machinery.PathFinder):
        @classmethod
        def find_spec(cls, name, *rest):
            return None if name in packages else super().find_spec(name, *rest)
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
"""


def run(shell, source):
    shell.python(HIDING + textwrap.dedent(source))


def test_a_missing_package_is_named_with_what_needs_it_and_the_remedy(shell):
    source = """
    hide("fastai", "lightning", "pytorch_lightning", "transformers", "numpy")
    for name, purpose, package in [
        ("fastai", "elbowroom.fastai", "fastai"),
        ("lightning", "elbowroom.lightning", "lightning"),
        ("transformers", "elbowroom.transformers", "transformers"),
        ("TokenStream", "TokenStream", "numpy"),
    ]:
        with pytest.raises(ModuleNotFoundError) as caught:
            getattr(elbowroom, name)
        cause = f"{purpose} needs the {package} package (No module named '{package}')"
        assert str(caught.value) == f"{cause}. Run `pip install {package}`."
        assert caught.value.name == caught.value.__cause__.name == package
    """
    run(shell, source)


def test_a_package_that_is_there_but_broken_fails_in_its_own_words(shell):
    shell.write("import what_it_lacks", "transformers.py")
    assert "No module named 'what_it_lacks'" in shell.python("elbowroom.transformers", code=1).stderr.splitlines()[-1]


def test_only_reading_safetensors_needs_the_package(shell):
    source = """
    hide("safetensors")
    model = nn.Linear(4, 4)
    for write in (elbowroom.save, elbowroom.export):
        assert write(model, "a.safetensors").written_bytes == os.path.getsize("a.safetensors") > 80
    model(torch.ones(4)).sum().backward()
    for missing in ("safetensors", "safetensors.torch"):
        with pytest.raises(ModuleNotFoundError, match="a.safetensors needs .*pip install safetensors") as caught:
            elbowroom.load(model, "a.safetensors")
        assert caught.value.name == missing
        sys.modules["safetensors"] = type(sys)("safetensors")  # As the empty directory that uninstalling may leave.
    assert holds(model.weight.grad, 1)
    """
    run(shell, source)


def test_loading_needs_no_module_that_transformers_4_lacks(shell):
    source = """
    import types
    hide("transformers")
    class PreTrainedModel(nn.ModuleDict):
        base_model_prefix, _keys_to_ignore_on_load_unexpected, _keys_to_ignore_on_save = "base", None, None
    sys.modules["transformers.modeling_utils"] = types.SimpleNamespace(PreTrainedModel=PreTrainedModel)
    base, model = nn.Linear(4, 4), PreTrainedModel({"base": nn.Linear(4, 4)})
    elbowroom.save(base, "base.pt")
    elbowroom.load(model, "base.pt")
    assert torch.equal(model.base.weight, base.weight)
    model["head"] = nn.Linear(4, 1, bias=False)
    with pytest.raises(ValueError, match="Missing from the file: head.weight"):
        elbowroom.load(model, "base.pt")
    """
    run(shell, source)
