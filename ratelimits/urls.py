"""Optional: `path("limits/", include("ratelimits.urls"))`."""

from django.urls import path

from ratelimits import metrics
from ratelimits.views.plans import plans
from ratelimits.views.usage import UsageView

app_name = "ratelimits"
urlpatterns = [
    path("usage/", UsageView.as_view(), name="usage"),
    path("plans/", plans, name="plans"),
    path("metrics/", metrics.view, name="metrics"),
]
