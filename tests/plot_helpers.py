"""What the tests of the plots share."""

import spide_scverse as spide


def strongest(adata):
    row = spide.get.results(adata).iloc[0]
    return {"gene": row["gene"], "index": row["index_type"], "niche": row["niche_type"]}


def all_with_gid(ax, gid):
    return [child for child in ax.get_children() if child.get_gid() == gid]


def with_gid(ax, gid):
    (artist,) = all_with_gid(ax, gid)
    return artist


def texts(labels):
    return [label.get_text() for label in labels]


def every_plot(adata):
    triplet = strongest(adata)
    arguments = {"niche": {"niche": triplet["niche"]}} | dict.fromkeys(
        ["spatial", "gradient", "triplet", "slopes"], triplet
    )
    plots = [(getattr(spide.pl, name), arguments.get(name, {})) for name in spide.pl.__all__]
    return [*plots, (spide.pl.triplet, triplet | {"adjusted": False})]


def follow_up(adata, name="first twelve"):
    """The steps after `tl.test` that some plot needs."""
    spide.tl.gene_sets(adata, net={name: adata.var_names[:12]}, progress=False)
    spide.tl.sensitivity(adata, fdr=0.5, progress=False)
    return adata
