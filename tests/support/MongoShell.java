import com.mongodb.client.MongoClients;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import org.bson.BsonDocument;
import org.bson.BsonString;
import org.bson.json.JsonMode;
import org.bson.json.JsonWriterSettings;

/** Runs the command on each line of its input, and prints the answer. See mongodb_source.py. */
public class MongoShell {
  public static void main(String[] arguments) throws Exception {
    var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var canonical = JsonWriterSettings.builder().outputMode(JsonMode.EXTENDED).build();
    try (var client = MongoClients.create(arguments[0])) {
      for (String line; (line = requests.readLine()) != null; ) {
        BsonDocument answer;
        try {
          var request = BsonDocument.parse(line);
          var database = client.getDatabase(request.getString("database").getValue());
          answer = database.runCommand(request.getDocument("command"), BsonDocument.class);
        } catch (RuntimeException error) {
          answer = new BsonDocument("error", new BsonString(error.toString()));
        }
        answers.println(answer.toJson(canonical));
      }
    }
  }
}
