import react from "@vitejs/plugin-react";
import { defineConfig } from "vite";

export default defineConfig({
  base: "/console/",
  plugins: [react()],
  build: {
    outDir: "../fabric/console",
    emptyOutDir: true,
    assetsInlineLimit: 0, // the content security policy allows no font in a data: URL
    license: { fileName: "licenses.txt" },
    reportCompressedSize: false,
  },
  // For `npm run dev`, beside a gateway on its default port.
  server: { proxy: { "^/(admin|v1)/": { target: "http://127.0.0.1:8080", changeOrigin: false } } },
});
