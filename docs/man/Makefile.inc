# The pages of sections 3, 4 and 7 are made from the headers' comments, with nothing but awk.
# To read one in the build tree: man -M .build/man stage_put
PAGES = .build/man
PAGE_FOLDERS = man3 man4 man7
# In the order of the index.
INDEXED_LAST = %/device.h %/threads.h %/uapi.h
DOCUMENTED = $(filter-out $(INDEXED_LAST),$(LIBSTAGE_SUBHEADERS)) \
	$(filter $(INDEXED_LAST),$(LIBSTAGE_SUBHEADERS))
PAGE_INPUTS = docs/man/read.awk docs/man/write.awk docs/man/libstage.7.in docs/man/stage.4.in \
	tools/examples/chardev-hello.c tools/examples/ring-hello.c

$(PAGES)/stamp: $(DOCUMENTED) $(PAGE_INPUTS) Makefile
	$(AM_V_GEN)rm -rf $(PAGES) && $(MKDIR_P) $(PAGE_FOLDERS:%=$(PAGES)/%) && \
	LC_ALL=C $(AWK) -v out=$(PAGES) -v srcdir=$(srcdir) -v version=$(PACKAGE_VERSION) \
		-f $(srcdir)/docs/man/read.awk -f $(srcdir)/docs/man/write.awk \
		$(DOCUMENTED:%=$(srcdir)/%) && touch $@

all-local: $(PAGES)/stamp
install-data-local: install-pages
uninstall-local: uninstall-pages
clean-local: clean-pages
.PHONY: install-pages uninstall-pages clean-pages

install-pages: $(PAGES)/stamp
	for folder in $(PAGE_FOLDERS); do \
		$(MKDIR_P) "$(DESTDIR)$(mandir)/$$folder" && \
		$(INSTALL_DATA) $(PAGES)/$$folder/* "$(DESTDIR)$(mandir)/$$folder" || exit; \
	done

uninstall-pages: $(PAGES)/stamp
	for page in $(PAGES)/man*/*; do \
		rm -f "$(DESTDIR)$(mandir)/$${page#$(PAGES)/}" || exit; \
	done

clean-pages:
	rm -rf $(PAGES)
