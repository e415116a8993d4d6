"""A few views that many tests use. A test that needs others defines its own `urlpatterns`."""

from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from rest_framework.decorators import api_view, permission_classes
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response


@api_view(["GET", "POST"])
def api(request):
    return Response({"ok": True})


@api_view(["GET"])
@permission_classes([IsAuthenticated])
def private(request):
    return Response({"user": request.user.pk})


@csrf_exempt
def plain(request):
    return JsonResponse({"ok": True})


urlpatterns = [
    path("admin/", admin.site.urls),
    path("api/lookup/", api, name="lookup"),
    path("api/report/", api, name="report"),
    path("api/private/", private, name="private"),
    path("plain/", plain, name="plain"),
    path("health/", plain, name="health"),
    path("login/", LoginView.as_view(template_name="admin/login.html"), name="login"),
]
