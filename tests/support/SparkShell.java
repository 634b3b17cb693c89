import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.iceberg.Schema;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.GenericRecord;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.data.parquet.GenericParquetWriter;
import org.apache.iceberg.deletes.EqualityDeleteWriter;
import org.apache.iceberg.parquet.Parquet;
import org.apache.iceberg.spark.Spark3Util;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;

/** Answers each line of JSON on its input with one on its output. See spark.py. */
public class SparkShell {
  static final Map<String, String> EXACT =
      Map.of(
          "ignoreNullFields", "false",
          "timestampFormat", "yyyy-MM-dd'T'HH:mm:ss.SSSSSSxxx",
          "timestampNTZFormat", "yyyy-MM-dd'T'HH:mm:ss.SSSSSS");
  static SparkSession session;

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err);
    session = SparkSession.builder().getOrCreate();
    ObjectMapper json = new ObjectMapper();
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = requests.readLine()) != null; ) {
      Map<String, Object> answer;
      try {
        answer = Map.of("rows", run(json.readTree(line)));
      } catch (Throwable error) {
        StringWriter trace = new StringWriter();
        error.printStackTrace(new PrintWriter(trace));
        answer = Map.of("error", trace.toString());
      }
      answers.println(json.writeValueAsString(answer));
    }
    System.exit(0);
  }

  static List<String> run(JsonNode request) throws Exception {
    if (request.has("settings")) {
      session = session.newSession();
      SparkSession.setActiveSession(session);
      for (var setting : request.get("settings").properties()) {
        session.conf().set(setting.getKey(), setting.getValue().asText());
      }
      return List.of();
    }
    if (request.has("table")) {
      Table table = Spark3Util.loadIcebergTable(session, request.get("table").asText());
      deleteByEquality(table, request.get("column").asText(), request.get("value").asLong());
      return List.of();
    }
    Dataset<Row> result = session.sql(request.get("sql").asText());
    if (result.columns().length == 0) {
      return List.of();
    }
    var text = functions.to_json(functions.struct(functions.col("*")), EXACT);
    return result.select(text).collectAsList().stream().map(row -> row.getString(0)).toList();
  }

  static void deleteByEquality(Table table, String column, long value) throws Exception {
    Schema key = table.schema().select(column);
    String location = table.locationProvider().newDataLocation(UUID.randomUUID() + ".parquet");
    EqualityDeleteWriter<Record> writer =
        Parquet.writeDeletes(table.io().newOutputFile(location))
            .forTable(table)
            .rowSchema(key)
            .createWriterFunc(GenericParquetWriter::create)
            .equalityFieldIds(key.findField(column).fieldId())
            .buildEqualityWriter();
    try (writer) {
      writer.write(GenericRecord.create(key).copy(column, value));
    }
    table.newRowDelta().addDeletes(writer.toDeleteFile()).commit();
  }
}
