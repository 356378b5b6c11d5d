from mirada.server.route import Route

ROUTES: list[Route] = []
