site_name: django-tiered-ratelimits
site_dir: build/manual
use_directory_urls: false

theme:
  name: mkdocs
  highlightjs: false # Pygments colours the code, so the site loads nothing from elsewhere
  navigation_depth: 3

plugins:
  - search: { separator: '[\s\-(]+' } # so that "peek" finds peek(key)

markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }

# A strict build fails on each of these.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /index.md
nav:
  - Start: [tutorial.md, install.md, migrating.md, testing.md]
  - Limit: [limits.md, meters.md, keys.md, logins.md, tenants.md, websockets.md, gateways.md]
  - Sell: [billing.md, stripe.md, portal.md, publishing.md, clients.md]
  - Manage: [admin.md, editing.md, policy.md, replay.md]
  - Operate: [production.md, alerts.md, history.md, metrics.md, failures.md, edge.md]
  - Look up: [reference.md, promises.md, architecture.md, benchmarks.md]
