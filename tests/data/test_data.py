import gzip
import pickle
import shutil
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from trojbench import InputError, Splits
from trojbench.data import arrays
from trojbench.data.cache import prepare
from trojbench.data.class_map import assign_outputs, output_names, read_class_map
from trojbench.data.samples import Sample
from trojbench.toolkit.folders import read_folder

SPLITS = ("train", "test", "probe", "spare")


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, **options)


def make_folders(root, names=("cat", "dog"), count=5, shape=(8, 8, 3), splits=("train", "test")):
    """The first pixel of each image tells its class."""
    for part, split in enumerate(splits):
        for label, name in enumerate(names):
            for number in range(count):
                pixels = noise([part, label, number], *shape)
                pixels[0, 0] = label
                save(root / split / name / f"{number}.png", pixels)
    return root


def write_idx(folder, train, test):
    folder.mkdir(parents=True)
    for prefix, (images, labels) in (("train", train), ("t10k", test)):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 1))


def test_mnist5k_is_stratified_and_its_splits_are_disjoint(tmp_path):
    data = pickle.loads(pickle.dumps(prepare("mnist5k", None, tmp_path)))
    counts = {name: data.split(name)[1].bincount().tolist() for name in SPLITS}
    assert counts == {"train": [400] * 10, "test": [70] * 10, "probe": [20] * 10, "spare": [10] * 10}
    assert len({image.numpy().tobytes() for name in SPLITS for image in data.split(name)[0]}) == 5000
    assert data.split("test")[1][:100].bincount().tolist() == [10] * 10
    pixels = data.split("train")[0].double() / 255
    assert (*data.mean, *data.std) == pytest.approx((pixels.mean().item(), pixels.std().item()), abs=1e-5)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(counts=st.lists(st.integers(2, 300), min_size=2, max_size=4), seed=st.integers(0, 99))
def test_the_order_of_the_source_changes_nothing(tmp_path_factory, counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    images = noise(seed, len(labels), 1, 2, 2)
    images[:, 0, 0, 0] = labels
    written = []
    for order in (np.arange(len(labels)), np.random.default_rng(seed).permutation(len(labels))):
        folder = tmp_path_factory.mktemp("arrays")
        splits = Splits(images[order], labels[order], images[order], labels[order], list(map(str, counts)))
        written.append((arrays.write_arrays(splits, folder), (folder / "images.npy").read_bytes()))
    assert written[0] == written[1]
    assert (np.load(folder / "images.npy")[:, 0, 0, 0] == np.load(folder / "labels.npy")).all()
    assert written[0][0]["sizes"]["probe"] == sum(min(50, max(1, count // 5)) for count in counts)
    assert sum(written[0][0]["sizes"].values()) == 2 * len(labels)


def test_a_source_is_read_one_slice_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 10 * 16)
    pixels, sizes = noise(0, 95, 1, 4, 4), []

    class Stream:
        def __len__(self):
            return len(pixels)

        def __getitem__(self, rows):
            sizes.append(len(pixels[rows]))
            return pixels[rows]

    labels = np.arange(95) % 2
    arrays.write_arrays(Splits(Stream(), labels, Stream(), labels, "ab"), tmp_path)
    assert max(sizes) == 10
    assert np.load(tmp_path / "images.npy").sum() == 2 * pixels.sum()


def test_numeric_folders_keep_one_class_map_when_a_class_has_no_test_images(tmp_path):
    root = make_folders(tmp_path / "set", [str(number) for number in range(12)], splits=("Train", "val"))
    shutil.rmtree(root / "val" / "3")
    data = prepare(str(root), None, tmp_path / "cache")
    assert data.class_names == tuple(map(str, range(12)))
    for name in SPLITS:
        images, labels = data.split(name)
        assert images[:, 0, 0, 0].tolist() == labels.tolist()
    assert set(data.split("test")[1].tolist()) == set(range(12)) - {3}


def test_pictures_of_every_kind_are_read(tmp_path):
    palette = Image.new("P", (6, 6), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    save(tmp_path / "a.PNG", np.full((20, 9), 77, np.uint8))
    save(tmp_path / "b.png", palette, transparency=bytes([0, 128]))
    save(tmp_path / "c.png", np.full((4, 4, 4), (1, 2, 3, 255), np.uint8))
    save(tmp_path / "d.png", np.full((4, 4), 257 * 100, np.uint16))
    save(tmp_path / "nested" / "e.JPEG", Image.new("CMYK", (64, 48), (0, 255, 255, 0)))
    for litter in ("._a.png", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/a.png", "__MACOSX/a.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("not a picture")
    images = read_folder(tmp_path, (3, 4, 4))
    assert images[:, :, 2, 2].tolist() == [[77] * 3, [10, 20, 30], [1, 2, 3], [100] * 3, [255, 0, 0]]


def test_a_photograph_is_turned_upright(tmp_path):
    upright, exif = noise(0, 4, 6), Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a.png", np.rot90(upright), exif=exif)
    assert (read_folder(tmp_path, (1, 4, 6))[0, 0].numpy() == upright).all()


def test_a_corrupt_image_is_named_and_leaves_nothing_behind(tmp_path):
    root = make_folders(tmp_path / "set")
    victim = root / "test" / "dog" / "2.png"
    victim.write_bytes(victim.read_bytes()[:80])
    with pytest.raises(InputError, match=r"dog.2\.png"):
        prepare(str(root), None, tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_the_cache_decodes_once_and_notices_changes(tmp_path, monkeypatch):
    root, cache = make_folders(tmp_path / "set"), tmp_path / "cache"
    first = prepare(str(root), None, cache)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert prepare(str(root), None, cache) == first
    (first.folder / "images.npy").write_bytes(b"cut short")
    assert prepare(str(root), None, cache).split("train")[0].shape == (10, 3, 8, 8)
    assert prepare(str(root), None, cache, {"size": 4, "channels": 1}).shape == (1, 4, 4)
    save(root / "train" / "cat" / "new.png", noise(99, 8, 8, 3))
    assert prepare(str(root), None, cache).digest != first.digest


def test_several_at_once_share_one_cache(tmp_path):
    root = make_folders(tmp_path / "set")
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: prepare(str(root), None, tmp_path / "cache"), range(4)))
    assert results == {prepare(str(root), None, tmp_path / "cache")}


def test_idx_files_and_class_folders_give_the_same_data(tmp_path):
    labels = (np.arange(50) % 10).astype(np.uint8)
    train, test = (noise(0, 50, 28, 28), labels), (noise(1, 50, 28, 28), labels)
    write_idx(tmp_path / "idx" / "MNIST" / "raw", train, test)
    for split, (images, _) in (("train", train), ("test", test)):
        for number, image in enumerate(images):
            save(tmp_path / "png" / split / str(labels[number]) / f"{number}.png", image)
    cache = tmp_path / "cache"
    data = prepare("mnist", tmp_path / "idx", cache)
    assert prepare("mnist", tmp_path / "png", tmp_path / "other").digest == data.digest
    assert prepare("mnist", None, cache) == data
    with pytest.raises(InputError, match=r"Fashion-MNIST is not in .*train-images-idx3-ubyte\.gz"):
        prepare("fashion-mnist", tmp_path / "idx", cache)
    with pytest.raises(InputError, match="MNIST is not in"):
        prepare("mnist", tmp_path / "other", cache)
    with pytest.raises(InputError, match="CIFAR-10 has"):
        prepare("cifar10", tmp_path / "png", cache)


def test_gtsrb_versions_have_different_digests(tmp_path):
    digests = set()
    for layout, count, labels in (("Training", 2, ".."), ("Final_Training/Images", 3, "Final_Test")):
        root = tmp_path / str(count) / "gtsrb" / "GTSRB"
        for label in range(43):
            for number in range(count):
                save(root / layout / f"{label:05}" / f"{number}.ppm", np.full((30 + label, 40, 3), label, np.uint8))
        for number in range(10):
            save(root / "Final_Test/Images" / f"{number}.ppm", np.full((50, 25, 3), 40 + number % 2, np.uint8))
        rows = "".join(f"{number}.ppm;25;{40 + number % 2}\n" for number in range(10))
        (root / labels / "GT-final_test.csv").write_text(f"Filename;Width;ClassId\n{rows}")
        data = prepare("gtsrb", tmp_path / str(count), tmp_path / "cache")
        assert (data.shape, data.classes, data.sizes["train"]) == ((3, 32, 32), 43, 43 * count)
        assert all(torch.equal(images[:, 0, 9, 9].long(), truth) for images, truth in map(data.split, SPLITS))
        digests.add(data.digest)
    assert len(digests) == 2


def test_imagenet10_takes_the_first_ten_classes(tmp_path):
    names = [f"n{number:08}" for number in range(12)]
    data = prepare("imagenet10", make_folders(tmp_path / "set", names, 2, splits=("train", "val")), tmp_path / "cache")
    assert (data.shape, data.class_names) == ((3, 112, 112), tuple(names[:10]))


@pytest.mark.parametrize(
    ("name", "loader", "file"),
    [
        ("mnist", "MNIST", "t10k-labels-idx1-ubyte.gz"),
        ("fashion-mnist", "FashionMNIST", "train-images-idx3-ubyte.gz"),
        ("cifar10", "CIFAR10", "cifar-10-batches-py"),
        ("gtsrb", "GTSRB", "GT-final_test.csv"),
        ("imagenet10", "Imagenette", "imagenette2-160.tgz"),
    ],
)
def test_without_a_network_the_message_says_which_files_to_put_where(tmp_path, monkeypatch, name, loader, file):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.datasets, loader, offline)
    with pytest.raises(InputError, match=f"Cannot download.*no route.*{file}.*--data-dir"):
        prepare(name, None, tmp_path)
    assert socket.getdefaulttimeout() is None


def test_a_download_is_read_from_where_torchvision_puts_it(tmp_path, monkeypatch):
    split = noise(0, 30, 28, 28), (np.arange(30) % 10).astype(np.uint8)
    monkeypatch.setattr(
        torchvision.datasets, "FashionMNIST", lambda root, download: write_idx(root / "FashionMNIST/raw", split, split)
    )
    assert prepare("fashion-mnist", None, tmp_path).class_names[9] == "Ankle boot"


def test_cifar_batches_with_other_checksums_are_not_unpickled(tmp_path, monkeypatch):
    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py" / "data_batch_1").write_bytes(pickle.dumps({}))
    monkeypatch.setattr(pickle, "load", None)
    with pytest.raises(InputError, match="incomplete or damaged"):
        prepare("cifar10", tmp_path, tmp_path / "cache")


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ("np.zeros((6, 3, 4, 5), np.uint8)", "[0, 1] * 3", None),
        ("np.zeros((6, 3, 4, 5))", "[0, 1] * 3", "must be uint8"),
        ("np.zeros((6, 4, 5, 3), np.uint8)", "[0, 1] * 3", "N x C x H x W"),
        ("np.zeros((6, 3, 4, 5), np.uint8)", "[0, 2] * 3", "from 0 to 1"),
        ("np.zeros((6, 3, 4, 5), np.uint8)", "[0, 1]", "6 images but labels"),
    ],
)
def test_a_third_party_data_set(tmp_path, images, labels, message):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\nfrom trojbench import Dataset, Splits\n"
        f"class Mine(Dataset):\n    def load(self, data_dir):\n        return Splits(*[{images}, {labels}] * 2, 'ab')\n"
    )
    if message:
        with pytest.raises(InputError, match=message):
            prepare(f"{tmp_path}/mine.py:Mine", None, tmp_path / "cache")
    else:
        data = prepare(f"{tmp_path}/mine.py:Mine", None, tmp_path / "cache")
        assert (data.name, data.shape) == ("Mine", (3, 4, 5))
        assert min(data.std) > 0


def test_only_a_few_images_of_a_large_folder_are_read(tmp_path):
    make_folders(tmp_path, count=12)
    (tmp_path / "test" / "cat" / "1.png").write_text("never opened")
    sample = Sample.of_folder(tmp_path, per_class=3)
    images, labels = sample.read(sample.shape, 1.0, {"cat": 0, "dog": 1})
    assert labels.tolist() == images[:, 0, 0, 0].tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    "content",
    [
        '{"chèvre": 2, "sea lion": 0}'.encode(),
        '{"0": "sea lion", "2": ["n02", "chèvre"]}'.encode(),
        '["sea lion", "ox", "chèvre"]'.encode(),
        "sea lion\nox\nchèvre\n".encode(),
        "My classes\r\n\r\nFolder;Output\r\nchèvre;2,0\r\nSea Lion;0\r\n".encode("cp1252"),
        "0\tsea lion\n2\tchèvre\n".encode("utf-16"),
        "chèvre: 2\nsea lion: 0\n".encode("utf-8-sig"),
        ",Index,Folder,Note\n0,2,chèvre,锅皋附款\n1,0,sea lion,\n".encode(),
        "0 sea lion\n2 chèvre\n".encode(),
    ],
)
def test_class_maps_as_people_write_them(tmp_path, content):
    (tmp_path / "map").write_bytes(content)
    class_map = read_class_map(tmp_path / "map")
    assert assign_outputs(["chèvre", "sea lion"], 3, class_map=class_map) == {"chèvre": 2, "sea lion": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,1\ndog,two\n", "line 2"),
        ("cat,1\n", "does not name the folder 'dog'"),
        ("cat,1\ndog,3\n", "outputs are 0 to 2"),
        ('{"cat": 0, "dog": 1, "cat": 2}', "two different outputs"),
        ('{"cat": 0.5, "dog": 1}', "cannot read the entry"),
    ],
)
def test_bad_class_maps(tmp_path, content, message):
    (tmp_path / "map").write_text(content)
    with pytest.raises(InputError, match=message):
        assign_outputs(["cat", "dog"], 3, class_map=read_class_map(tmp_path / "map"))


def test_folders_map_by_themselves_where_they_can():
    outputs = assign_outputs(["n01440764", "n03888257"], 1000)
    assert outputs == {"n01440764": 0, "n03888257": 701}
    assert output_names(outputs, 1000)[701] == "parachute"
    assert assign_outputs(["00003", "11"], 43) == {"00003": 3, "11": 11}
    assert assign_outputs(["1", "2"], 2) == {"1": 0, "2": 1}
    assert assign_outputs(["ant", "bee"], 2, class_names=("bee", "ant")) == {"ant": 1, "bee": 0}
    with pytest.raises(InputError, match="--class-map"):
        assign_outputs(["ant", "bee"], 10)
