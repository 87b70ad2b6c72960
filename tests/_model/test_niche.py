from helpers import niches

from spide_scverse._data.stored import store
from spide_scverse._model import counted_types


def test_the_niches_are_stored_in_the_order_of_their_kinds(adata):
    niches(adata, gradients="area", ligands={"gene_0": "both"}, merge={"both": ["type_0", "type_2"]})
    info = store.read_niche_info(adata, "spide")
    kinds = {"both": "type", "type_1": "type", "gene_0 from both": "ligand", "area": "gradient"}
    assert [(niche.name, niche.kind) for niche in info.niches] == list(kinds.items())
    assert counted_types(info.niches, info.types).tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 0]]
