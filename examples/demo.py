"""Analyse the toy cohort, print its top calls and write its report."""

import spide_scverse as spide

adata = spide.datasets.toy()
spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
spide.tl.fit(adata, sample_key="patient", condition="response", reference="non-responder")
spide.tl.test(adata)

triplet = ["gene", "index_type", "niche_type", "contrast"]
calls = spide.get.results(adata, test="condition", fdr=0.05)
calls["planted"] = calls.set_index(triplet).index.isin(adata.uns["truth"].set_index(triplet).index)
print(spide.get.summary(adata), "\n")
print("Genes whose slope on a niche differs between responders and non-responders:")
shown = [*triplet[:3], "sigma", "estimate", "ci_low", "ci_high", "qvalue", "planted"]
print(calls[shown].head(10).to_string(index=False, float_format="{:.3g}".format))

spide.report(adata, "report.html", title="The toy cohort")
print("\nOpen report.html in a browser.")
