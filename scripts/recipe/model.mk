# The bundled model's recipe; docs/model.md describes it. Run again, it goes on where it was stopped.
DATA ?= runs/data
# LUNA16's annotations_excluded.csv, if you have it.
EXCLUDED ?=
RUN ?= runs/model
# Clinical scans that nothing learns from, with commas between.
HOLD_OUT ?=
# Overrides for the detector's training, such as train.steps=500.
SET ?=
LUNG_STEPS ?= 8000
LOBE_STEPS ?= 4000

LIDC := $(DATA)/lidc
CLINIC := $(DATA)/clinic
# NumPy's idle threads would spin on the cores that the networks need.
RECIPE := OPENBLAS_NUM_THREADS=1 $(BIN)/python scripts/recipe
# Their fissures cannot be seen, or were outlined wrongly.
NO_FISSURES := scan-0006,flt-breast-001-day0,flt-breast-001-day64,petctdx-a0001-soft,lctsc-101,lctsc-103,4d-lung-113

.PHONY: model model-data
model: $(RUN)/model.safetensors

model-data: | $(READY)
	$(BIN)/nodulenet download lidc qin-lung-ct lungct-diagnosis 4d-lung lctsc acrin-flt-breast lung-pet-ct-dx nlst \
		--series scripts/recipe/manifest.csv -o $(DATA)/download
	$(RECIPE)/build_data.py $(DATA)/download $(DATA) $(if $(EXCLUDED),--excluded $(EXCLUDED))
	$(RECIPE)/outline_lungs.py $(LIDC) $(LIDC)/lungs

$(RUN)/lung-labels.done: | $(READY)
	$(RECIPE)/outline_lungs.py $(CLINIC) $(RUN)/lung-labels
	touch $@

$(RUN)/lungs.safetensors: $(RUN)/lung-labels.done
	$(RECIPE)/train_lungs.py $(LIDC)/images:$(LIDC)/lungs $(CLINIC)/images:$(RUN)/lung-labels \
		$(addsuffix :$(RUN)/lung-labels,$(wildcard $(CLINIC)/uncut)) --steps $(LUNG_STEPS) -o $@ \
		--hold-out scan-0001,scan-0005,lctsc-101,$(HOLD_OUT)

$(RUN)/joined.done: | $(READY)
	$(RECIPE)/gather.py $(LIDC) $(CLINIC) $(RUN)/joined --hold-out=$(HOLD_OUT)
	touch $@

# A run writes its model at each validation, so only the stamp says that it has ended.
$(RUN)/detector.done: $(RUN)/lungs.safetensors $(RUN)/joined.done
	$(BIN)/nodulenet train --config configs/bundled.yaml data.root=$(RUN)/joined train.segmenters=$< $(SET) \
		-o $(RUN)/detector --resume
	touch $@

$(RUN)/lobe-labels.done: $(RUN)/lung-labels.done
	$(RECIPE)/outline_lobes.py $(LIDC)/images:$(LIDC)/lungs $(CLINIC)/images:$(RUN)/lung-labels -o $(RUN)/lobe-labels \
		--leave-out $(NO_FISSURES) --no-horizontal scan-0010
	touch $@

$(RUN)/lobes.safetensors: $(RUN)/lungs.safetensors $(RUN)/lobe-labels.done
	$(RECIPE)/train_lobes.py $(LIDC)/images:$(RUN)/lobe-labels $(CLINIC)/images:$(RUN)/lobe-labels \
		--model $< --steps $(LOBE_STEPS) -o $@ --hold-out scan-0001,scan-0002,scan-0005,qin-lsc-0003,$(HOLD_OUT)

$(RUN)/model.safetensors: $(RUN)/detector.done $(RUN)/lobes.safetensors
	$(RECIPE)/assemble.py $(RUN)/detector/model.safetensors $(RUN)/lobes.safetensors -o $@
